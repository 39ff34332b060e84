import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.data import SampleOptions, open_samples
from requant.data.sources import sample_files
from requant.ir import DType, Quantization, TensorType
from requant.support.errors import SamplesError, UsageError

PICTURE = {"image": TensorType(DType.FLOAT32, (1, 4, 5, 3))}
CODES = {"image": TensorType(DType.INT8, (1, 4, 5, 3), Quantization.per_tensor(2.0, -10))}
X = np.arange(6 * 60, dtype=np.float32).reshape(6, 4, 5, 3) % 101


def read(samples, inputs=PICTURE, **options):
    return open_samples(samples, inputs, SampleOptions(**options)).read()["image"][:, 0]


@pytest.mark.parametrize(
    "samples",
    [
        X.astype(np.float64),
        X.astype(">f4"),
        X.astype(np.uint8),
        np.asfortranarray(X),
        X[:, None],
        X.transpose(0, 3, 1, 2),
        X.transpose(0, 3, 1, 2)[:, None],
    ],
)
def test_every_spelling_of_an_array_gives_the_same_values(tmp_path, samples):
    np.save(tmp_path / "a.npy", samples)
    np.savez_compressed(tmp_path / "a.npz", anything=samples)
    for source in (samples, tmp_path / "a.npy", str(tmp_path / "a.npz"), {"image": samples}):
        assert_array_equal(read(source), X, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(X),
        lambda: list(X),
        lambda: X.tolist(),
        lambda: [X[:4], X[4:]],
        lambda: ({"image": x[None]} for x in X),
        lambda: lambda: ([x[None]] for x in X),
    ],
)
def test_an_iterable_can_be_read_again(make):
    samples = open_samples(make(), PICTURE)
    assert_array_equal(samples.read()["image"][:, 0], X)
    assert_array_equal(samples[1::2].read(1, 3)["image"][:, 0], X[3::2])


def test_only_the_inputs_own_type_is_taken_as_codes():
    assert_array_equal(read(X.astype(np.int8), CODES), X)
    real = np.floor(X / 2 + 0.5) - 10
    assert_array_equal(read(X.astype(np.uint8), CODES), real)
    assert_array_equal(read(X.astype(np.int8), CODES, mean=0), real)


def test_mean_and_std_follow_the_channels_after_bgr():
    wanted = (X[..., ::-1] - np.float32([1, 2, 3])) / np.float32(2)
    options = {"mean": [1, 2, 3], "std": 2, "bgr": True}
    assert_array_equal(read(X, **options), wanted)
    tall = np.tile(X, (1, 2, 1, 1))
    planar = {"image": TensorType(DType.FLOAT32, (1, 3, 8, 5))}
    assert_array_equal(read(tall, planar, **options)[:, :, :4], wanted.transpose(0, 3, 1, 2))
    with pytest.raises(UsageError, match="--mean has 2 values"):
        read(X, mean=[1, 2])


def test_a_fixed_batch_is_filled_from_the_samples():
    samples = open_samples(
        {"x": X, "y": range(6)}, {"image": TensorType(DType.FLOAT32, (4, 4, 5, 3))}
    )
    assert_array_equal(samples.read()["image"].reshape(8, 4, 5, 3), X[[0, 1, 2, 3, 4, 5, 5, 5]])
    assert_array_equal(samples[1:].labels, [4, 5])


def test_channels_are_found_where_whole_batches_are_given():
    x = np.arange(2 * 2 * 3 * 5 * 6, dtype=np.float32).reshape(2, 2, 3, 5, 6)
    inputs = {"image": TensorType(DType.FLOAT32, x.shape[1:])}
    found = open_samples(x, inputs, SampleOptions(mean=[1, 2, 3], bgr=True)).read()["image"]
    assert_array_equal(found, x[:, :, ::-1] - np.float32([1, 2, 3])[:, None, None])


def test_an_input_without_a_batch_axis_takes_samples_with_one():
    inputs = {"image": TensorType(DType.FLOAT32, X.shape[1:])}
    assert_array_equal(open_samples(X[:, None], inputs).read()["image"], X)


def test_a_list_for_several_inputs_may_hold_a_scalar():
    inputs = PICTURE | {"gain": TensorType(DType.FLOAT32, ())}
    batch = open_samples(([x, gain] for gain, x in enumerate(X)), inputs).read()
    assert_array_equal(batch["image"][:, 0], X)
    assert_array_equal(batch["gain"], range(6))


def test_inputs_are_bound_by_name():
    inputs = dict.fromkeys("zy", PICTURE["image"])
    samples = open_samples({"y": X, "z": -X, "labels": np.eye(6)[::-1]}, inputs)
    assert_array_equal(samples.read()["z"][:, 0], -X)
    assert_array_equal(samples.labels, [5, 4, 3, 2, 1, 0])
    with pytest.raises(SamplesError, match="no samples for z; it has y"):
        open_samples({"y": X}, inputs)
    with pytest.raises(SamplesError, match=r"differ \(5 for z, 6 for y\)"):
        open_samples({"y": X, "z": X[1:]}, inputs)


def with_value(value):
    spoiled = X.astype(np.float64)
    spoiled[4, 1, 2, 0] = value
    return spoiled


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (with_value(np.nan), r"sample 4 holds NaN at \[1, 2, 0\]"),
        (list(with_value(-np.inf)), "^sample 4 holds infinity"),
        (with_value(1e300), "sample 4 holds 1e"),
        (X[:0], "no samples"),
        ([], "no samples"),
        (X[:, :3], r"\[6, 3, 5, 3\] does not fit the input image of shape \[1, 4, 5, 3\]"),
        (X.transpose(0, 2, 1, 3), "does not fit"),
        (X.transpose(0, 2, 3, 1), "does not fit"),
        ([[[[1], [2, 3]]]], "the shapes vary"),
        ([X[0], X[1, :2]], "sample 1: the shape"),
        (X.astype(complex), "complex128"),
        (5, "cannot be int"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(SamplesError, match=message):
        read(samples)


def test_token_numbers_must_be_whole():
    with pytest.raises(SamplesError, match=r"sample 1 holds 2\.5"):
        read(np.array([[1.0], [2.5]]), {"image": TensorType(DType.INT32, (1, 1))})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_files_are_never_unpickled(tmp_path):
    objects = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=objects)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(SamplesError, match="never unpickles"):
            read(tmp_path / name)
    np.savez(tmp_path / "beside.npz", x=X, names=objects)
    assert_array_equal(read(tmp_path / "beside.npz"), X)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez_compressed, "a.npz")])
def test_a_file_cut_off_anywhere_is_refused(tmp_path, save, name):
    path = tmp_path / name
    save(path, X)
    data = path.read_bytes()
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        with pytest.raises(SamplesError, match=name):
            read(path)


def test_a_header_that_claims_too_much_takes_no_memory(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 4, 5, 3)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(SamplesError, match="cut off"):
        read(tmp_path / "a.npz")


def test_files_come_in_one_order_on_every_system(tmp_path):
    for name in ("a.npy", "B.npy"):
        np.save(tmp_path / name, X)
    assert [file.name for file in sample_files(tmp_path)] == ["B.npy", "a.npy"]


def test_what_was_read_no_longer_depends_on_the_file(tmp_path):
    """A view would keep the file mapped, and memory would grow with the number of samples."""
    np.save(tmp_path / "a.npy", X)
    found = read(tmp_path / "a.npy")
    np.load(tmp_path / "a.npy", mmap_mode="r+")[:] = 0
    assert_array_equal(found, X)


@pytest.mark.parametrize(
    "keys", ["X Y", "arr_0 arr_1", "x_train y_train", "images labels", "data target"]
)
def test_samples_and_labels_go_by_the_usual_keys(keys):
    samples = open_samples(dict(zip(keys.split(), (X, np.arange(6)), strict=True)), PICTURE)
    assert_array_equal(samples.read()["image"][:, 0], X)
    assert_array_equal(samples.labels, range(6))


def test_labels_stay_with_their_own_split():
    arrays = {"x_test": X, "y_train": np.zeros(6), "x_train": -X, "y_test": np.ones(6)}
    samples = open_samples(arrays, PICTURE)
    assert_array_equal(samples.read()["image"][:, 0], X)
    assert_array_equal(samples.labels, np.ones(6))


def test_the_archives_of_a_folder_are_joined_and_told_apart(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:2], y=[5, 4])
    np.savez(tmp_path / "b.npz", x=X[2:], y=[3, 2, 1, 0])
    samples = open_samples(tmp_path, PICTURE)
    assert_array_equal(samples.read()["image"][:, 0], X)
    assert_array_equal(samples.labels, [5, 4, 3, 2, 1, 0])
    assert_array_equal(samples[1:].files, [0, 1, 1, 1, 1])
