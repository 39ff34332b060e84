import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from requant.data import SampleOptions, open_samples
from requant.ir import DType, Quantization, TensorType
from requant.support.diagnostics import collect_remarks
from requant.support.errors import SamplesError
from tests.helpers.needs import imported

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


def opened(path, shape=(1, 4, 6, 3), **options):
    inputs = {"x": TensorType(DType.FLOAT32, shape)}
    return open_samples(path, inputs, SampleOptions(**{"std": 1, **options}))


def pixels(path, *shape, **options):
    return opened(path, *shape, **options).read()["x"][:, 0]


@pytest.mark.parametrize(
    ("picture", "wanted"),
    [
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(RGB).convert("RGBA"), RGB),
        (Image.fromarray(RGB).quantize(24), RGB),
        (Image.fromarray(RGB[..., 0]), GREY),
        (Image.fromarray(RGB[..., 0].astype(np.uint16) * 16), GREY * 16.0),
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


def test_pixels_need_a_scale_and_flags_go_before_the_models(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(SamplesError, match="Pass the --mean and --std"):
        pixels(tmp_path, std=None)
    stated = ((64.0,), (2.0,))
    assert_array_equal(pixels(tmp_path, std=None, stated_scale=stated), [RGB / 2 - 32])
    assert_array_equal(pixels(tmp_path, std=4, stated_scale=stated), [RGB / 4])


@pytest.mark.parametrize(("dtype", "lowest"), [(DType.UINT8, 0), (DType.INT8, -128)])
def test_pixels_are_codes_only_of_an_input_that_spans_their_range(tmp_path, dtype, lowest):
    def codes(scale, zero_point, **options):
        type = TensorType(dtype, (1, 4, 6, 3), Quantization.per_tensor(scale, zero_point + lowest))
        return open_samples(tmp_path, {"x": type}, SampleOptions(**options)).read()["x"][0, 0]

    Image.fromarray(RGB).save(tmp_path / "a.png")
    for found in (codes(1, 0), codes(1 / 255, 0), codes(1 / 128, 127), codes(0.47, 0, codes=True)):
        assert_array_equal(found, RGB.astype(int) + lowest)
    with pytest.raises(SamplesError, match="--mean and --std"):
        codes(0.47, 0)


def test_a_scale_for_other_pixels_is_refused_with_the_right_one(tmp_path):
    torchvision = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    Image.fromarray(RGB).save(tmp_path / "a.png")
    for source in (tmp_path, RGB, RGB.astype(np.float32)):
        with pytest.raises(SamplesError, match=r"--mean 123\.675,116\.28,103\.53 --std 58\.395,"):
            pixels(source, **torchvision)
    assert abs(pixels(RGB / 255, **torchvision)).max() < 3
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(tmp_path / "b.png")
    with pytest.raises(SamplesError, match="pass --mean 0 --std 65535"):
        pixels(tmp_path / "b.png", std=255)
    with pytest.raises(SamplesError, match=r"b\.png: its pixels have another number of bits"):
        pixels(tmp_path, std=65535)


def test_no_bit_is_dropped(tmp_path):
    values = (RGB.astype(np.uint16) * 16 + 5).astype(">u2")
    (tmp_path / "a.pgm").write_bytes(b"P5 6 4 4095\n" + values[..., 0].tobytes())
    Image.fromarray(values[..., 0].astype(np.float32)).save(tmp_path / "a.tif")
    for name in ("a.pgm", "a.tif"):
        assert_array_equal(pixels(tmp_path / name, (1, 4, 6, 1)), [values[..., :1]])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(SamplesError, match="more than 8 bits"):
        pixels(tmp_path / "a.png")


def test_resizing_without_antialiasing_reads_the_nearest_pixels_only():
    stripes = np.tile(np.float32([0, 90, 0]), (1, 3, 2))[..., None]
    options = {"resize": "stretch", "no_antialias": True}
    assert_array_equal(pixels(stripes, (1, 1, 2, 1), **options).ravel(), [90, 90])
    ramp = np.float32([[0, 8], [0, 8]]).reshape(1, 2, 2, 1)
    assert_array_equal(pixels(ramp, (1, 2, 4, 1), **options)[0, 0].ravel(), [0, 2, 6, 8])


@pytest.mark.parametrize("suffix", ["avif", "heic"])
def test_the_pictures_of_phones(tmp_path, suffix):
    if suffix == "heic":
        imported("pillow_heif").register_heif_opener()
    Image.new("RGB", (60, 40), (200, 100, 30)).save(tmp_path / f"a.{suffix}", quality=95)
    assert abs(pixels(tmp_path) - [200, 100, 30]).max() <= 3


@pytest.mark.parametrize("suffix", ["avif", "heic", "png", "pgm"])
def test_a_damaged_picture_is_read_or_refused_by_name(tmp_path, suffix):
    if suffix == "heic":
        imported("pillow_heif").register_heif_opener()
    path, rng, refusals = tmp_path / f"a.{suffix}", np.random.default_rng(0), []
    Image.fromarray(RGB).save(path)
    whole = path.read_bytes()
    for place in rng.integers(len(whole), size=40):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            pixels(path)
        except SamplesError as error:
            refusals.append(str(error))
    assert refusals
    assert all(path.name in each for each in refusals)
