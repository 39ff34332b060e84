import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from requant.data import SampleOptions, open_samples
from requant.ir import DType, TensorType
from requant.support.diagnostics import collect_remarks
from requant.support.errors import SamplesError

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


def opened(path, shape=(1, 4, 6, 3), **options):
    return open_samples(path, {"x": TensorType(DType.FLOAT32, shape)}, SampleOptions(**options))


def pixels(path, *shape, **options):
    return opened(path, *shape, **options).read()["x"][:, 0]


@pytest.mark.parametrize(
    ("picture", "wanted"),
    [
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(RGB).convert("RGBA"), RGB),
        (Image.fromarray(RGB).quantize(24), RGB),
        (Image.fromarray(RGB[..., 0]), GREY),
        (Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), GREY),
    ],
    ids=["rgb", "rgba", "palette", "grey", "16-bit"],
)
def test_every_mode_gives_the_same_pixels(tmp_path, picture, wanted):
    picture.save(tmp_path / "a.PNG")
    assert_array_equal(pixels(tmp_path), [wanted])


def test_a_rotated_photograph_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: turn clockwise to view
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    assert_array_equal(pixels(tmp_path), [RGB])
    assert_array_equal(pixels(tmp_path, (1, 3, 4, 6))[0].shape, (3, 4, 6))


@pytest.mark.parametrize(
    ("resize", "top", "middle"),
    [
        ("crop", [200] * 4, [200] * 4),
        ("letterbox", [0] * 4, [100, 200, 200, 100]),
        ("stretch", [100, 200, 200, 100], [100, 200, 200, 100]),
    ],
)
def test_resizing(tmp_path, resize, top, middle):
    wide = np.repeat(np.uint8([100, 200, 200, 100]), 40)[None].repeat(80, axis=0)
    Image.fromarray(wide).save(tmp_path / "a.png")
    for source in (tmp_path, wide[None, ..., None]):
        rows = pixels(source, (1, 4, 4, 1), resize=resize)[0, :2, :, 0]
        assert_array_equal(np.round(rows, -2), [top, middle])


def make_classes(folder, *names):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(np.full((4, 6, 3), index, np.uint8)).save(folder / name, "PNG")


def test_subfolders_are_classes_and_strays_are_passed_over(tmp_path):
    make_classes(tmp_path, "cat/a.png", "dog/a.Png", "dog/b.jpeg")
    for stray in ("cat/Thumbs.db", "cat/._a.png", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    with collect_remarks() as remarks:
        samples = opened(tmp_path)
    assert_array_equal(samples.labels, [0, 1, 1])
    assert_array_equal(samples.read()["x"].mean(axis=(1, 2, 3, 4)), [0, 1, 2])
    assert "Passed over 2 other file(s)" in remarks.notes[0]


def test_numbered_subfolders_are_their_numbers(tmp_path):
    make_classes(tmp_path, "10/a.png", "2/a.png")
    assert_array_equal(opened(tmp_path).labels, [10, 2])
    assert_array_equal(opened(tmp_path).labels_in_text_order, [0, 1])


def test_real_labels_are_the_targets_of_a_regression(tmp_path):
    np.savez(tmp_path / "a.npz", x=[RGB, RGB], y=[[1.5, 2], [-3, 4]])
    (tmp_path / "y.txt").write_text("0.25\n-7")
    assert opened(tmp_path / "a.npz").labels is None
    assert_array_equal(opened(tmp_path / "a.npz")[1:].targets, [[-3, 4]])
    given = opened(tmp_path / "a.npz", labels=tmp_path / "y.txt")
    assert_array_equal(given.targets, [[0.25], [-7]])


@pytest.mark.parametrize(
    "text",
    [
        "7\n3\n",
        "label\r\n7\r\n3",
        "7,3",
        "b.png 3\na.png 7",
        "file;label;name\npics\\b.png;3;x\npics\\a.png;7;y",
        "id,class\na,7\nb,3",
    ],
)
def test_labels_from_a_file(tmp_path, text):
    make_classes(tmp_path, "pics/a.png", "pics/b.png")
    (tmp_path / "labels.txt").write_text(text)
    assert_array_equal(opened(tmp_path / "pics", labels=tmp_path / "labels.txt").labels, [7, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("7\n3\n1", "3 labels for 2 samples"),
        ("a.png,1\nc.png,2", "no row for"),
        ("7\ncat", "line 2"),
        ("nan\n2", "finite numbers"),
        ("a.png\nb.png", "which column"),
    ],
)
def test_bad_labels_are_named(tmp_path, text, message):
    make_classes(tmp_path, "pics/a.png", "pics/b.png")
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(SamplesError, match=message):
        opened(tmp_path / "pics", labels=tmp_path / "labels.txt")


def test_a_broken_picture_or_an_empty_folder_is_named(tmp_path):
    with pytest.raises(SamplesError, match="no samples in it"):
        opened(tmp_path)
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(SamplesError, match=r"broken\.jpg: cannot read it as a picture"):
        pixels(tmp_path)
