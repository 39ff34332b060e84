"""Detectors that always see the same three objects, written in the form of each head."""

import json

import numpy as np
import pytest
from flatbuffers import flexbuffers
from numpy.testing import assert_allclose
from PIL import Image

import requant
from requant import ops
from requant.analysis.detection.boxes import Boxes
from requant.data.boxes import Annotation, BoxLabels
from requant.data.pictures import Frame
from requant.ir import Builder, DType, Model, TensorType
from requant.options import SampleOptions
from requant.runtime.fidelity import ModelPair
from tests.helpers.needs import need_package
from tests.helpers.tflite_files import RawFile

HEIGHT, WIDTH = 64, 96
CORNERS = np.array([[4, 20, 28, 40], [40, 18, 80, 44], [60, 24, 70, 36]], float)
CLASSES, CATEGORIES = [0, 2, 1], [1, 3, 7]
EXTENT = np.array([WIDTH, HEIGHT] * 2)
CELLS = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]
)
OPTIONS = {"std": 255, "resize": "letterbox", "pad": 114}


def rows(count, per_cell=1):
    """Centres, sizes, objectness and scores. The last object is seen twice, less surely."""
    cells = np.tile(CELLS, (per_cell, 1))
    table = np.hstack([(cells[:, :2] + 0.5) * cells[:, 2:], np.zeros((len(cells), 6))])
    table[:, 2:4] = 8
    for row, index in enumerate([*range(count), count - 1]):
        start, end = CORNERS[index].reshape(2, 2)
        scores = np.eye(3)[CLASSES[index]] * (0.9 - 0.1 * row)
        table[row] = [*(start + end) / 2, *end - start, 1, *scores]
    return table


def undecoded(count):
    table = rows(count)
    table[:, :2] = table[:, :2] / CELLS[:, 2:] - CELLS[:, :2]
    table[:, 2:4] = np.log(table[:, 2:4] / CELLS[:, 2:])
    return [table]


def ssd(count, order, has_background):
    centres, sizes, scores = np.hsplit(np.delete(rows(count), 4, axis=1), [2, 4])
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) / EXTENT
    background = [1 - scores.sum(axis=1, keepdims=True)] if has_background else []
    return [np.hstack([*background, scores]), corners[:, order]]


def detector(*outputs):
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (1, HEIGHT, WIDTH, 3)))
    pixel = b.add(ops.Slice((ops.Span(0, 1),) * 4), x)
    zero = b.add(ops.Reshape((1, 1, 1)), b.add(ops.Sub(), pixel, pixel))
    results = [b.add(ops.Add(), zero, b.constant(each[None], DType.FLOAT32)) for each in outputs]
    return Model((b.finish(results),))


@pytest.fixture
def pictures(tmp_path):
    """The letterbox shrinks them by half, and lays them 16 rows down."""
    (tmp_path / "pictures").mkdir()
    for shade, name in ((40, "a.png"), (200, "b.png")):
        Image.new("RGB", (192, 64), (shade, 0, 90)).save(tmp_path / "pictures" / name)
    return tmp_path / "pictures"


@pytest.fixture
def labels(tmp_path):
    need_package("pycocotools")
    boxes = 2 * np.hstack([CORNERS[:, :2] - (0, 16), CORNERS[:, 2:] - CORNERS[:, :2]])
    stored = {
        "images": [
            {"id": name, "file_name": f"val/{name}.png", "width": 192, "height": 64}
            for name in "cba"
        ],
        "annotations": [
            {"image_id": name, "category_id": CATEGORIES[number], "bbox": box}
            for name in "cba"
            for number, box in zip(CLASSES, boxes.tolist(), strict=True)
        ],
        "categories": [{"id": each} for each in reversed(CATEGORIES)],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(stored))
    return tmp_path / "boxes.json"


def own_decoder(outputs):
    (table,) = outputs.values()
    return table[:, :4][table[:, 4] > 0], table[:, 4][table[:, 4] > 0], table[table[:, 4] > 0, 5]


def own_list(count):
    return [np.column_stack([CORNERS, np.arange(3) < count, CLASSES])]


@pytest.mark.parametrize(
    ("head", "named", "outputs"),
    [
        ("yolov5", None, lambda n: [rows(n, 3)]),
        ("yolov5", None, lambda n: [rows(n, 3) / [*EXTENT, 1, 1, 1, 1]]),
        ("yolov8", None, lambda n: [np.delete(rows(n), 4, axis=1).T]),
        ("yolov8", None, lambda n: [np.delete(rows(n), 4, axis=1)]),
        ("yolox", None, lambda n: [rows(n)]),
        ("yolox", None, undecoded),
        ("ssd", "ssd", lambda n: ssd(n, [1, 0, 3, 2], has_background=False)),
        ("ssd-xyxy", "ssd-xyxy", lambda n: ssd(n, [0, 1, 2, 3], has_background=True)),
        ("custom", own_decoder, own_list),
    ],
)
def test_losing_one_object_of_three_costs_a_third(pictures, labels, head, named, outputs):
    models = detector(*outputs(3)), detector(*outputs(2))
    comparison = requant.compare(*models, pictures, labels=labels, detector=named, **OPTIONS)
    found = comparison.detections
    assert (found.head, found.float, found.quantized, found.survived) == (head, 6, 4, 4)
    assert_allclose([found.map.float, found.map.quantized], [1, 2 / 3])
    assert comparison.verdict == "poor"
    assert comparison.headline.startswith("mAP goes from 100.0% to 66.7%. Of 6 detections")


def test_the_post_process_is_read_whatever_the_order_of_its_outputs(tmp_path, pictures, labels):
    f = RawFile()
    x = f.input([1, HEIGHT, WIDTH, 3])
    pixels = f.apply("SLICE", [x, f.constant([0] * 4), f.constant([1, 3, 4, 1])], [1, 3, 4, 1])
    flat = f.apply("RESHAPE", [pixels, f.constant([1, 3, 4])], [1, 3, 4])
    offsets = f.apply("SUB", [flat, flat], [1, 3, 4])
    scores = f.constant(0.9 * np.eye(4)[None, np.add(CLASSES, 1)], "float32")
    start, end = np.hsplit((CORNERS / EXTENT)[:, [1, 0, 3, 2]], 2)
    anchors = f.constant(np.hstack([(start + end) / 2, end - start]), "float32")
    options = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3}
    options |= dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 5.0)
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    results, stored = [f.tensor(()) for _ in range(4)], list(flexbuffers.Dumps(options))
    f.operator(
        "TFLite_Detection_PostProcess", [offsets, scores, anchors], results, customOptions=stored
    )
    (model := tmp_path / "ssd.tflite").write_bytes(f.finish(*(results[i] for i in (2, 0, 3, 1))))
    comparison = requant.compare(model, model, pictures, labels=labels, **OPTIONS)
    assert (comparison.detections.head, comparison.detections.survived) == ("ssd", 6)
    assert (comparison.verdict, comparison.detections.map.float) == ("good", pytest.approx(1))
    misread = requant.compare(
        model, model, pictures, labels=labels, std=255, resize="letterbox-top-left"
    )
    assert "The float model itself misses the labels" in misread.headline


def test_outputs_that_were_split_are_joined_again(pictures):
    graph = detector(*np.hsplit(rows(3, 3), [4])).graph()
    b = Builder()
    b.inputs.update(graph.inputs)
    joined = b.add(ops.Concat(2), *graph.outputs.values(), name="joined")
    whole = type(graph)(graph.inputs, (*graph.nodes, joined.producer), {"joined": joined})
    options = {"split_outputs": True, "effort": "minmax", **OPTIONS}
    result = requant.quantize(Model((whole,)), pictures, **options)
    assert len(result.model.graph().outputs) == 2
    found = requant.compare(Model((whole,)), result, pictures, **OPTIONS).detections
    assert (found.float, found.survived, found.map) == (6, 6, None)


def test_a_head_in_doubt_is_not_guessed(pictures, labels):
    model = detector(*ssd(3, [0, 1, 2, 3], has_background=True))
    comparison = requant.compare(model, model, pictures, **OPTIONS)
    assert comparison.detections is None
    assert any("--detector ssd or --detector ssd-xyxy" in each for each in comparison.notes)
    for options, message in [
        ({"labels": labels}, "Name that with --detector"),
        ({"detector": "yolov8"}, "of the head yolov8"),
        ({"detector": lambda outputs: None}, "must return boxes"),
        ({"detector": lambda outputs: ([[0, 0, 1, 1]], [1], [3]), "labels": labels}, "class 3"),
    ]:
        with pytest.raises(requant.UsageError, match=message):
            requant.compare(model, model, pictures, **options, **OPTIONS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bbox"', '"box"', r"annotations\.0\.bbox"),
        ("val/a.png", "val/d.png", r"no image for .*a\.png"),
        ("val/c.png", "train/a.png", "several images"),
        ('{"id": 7}', '{"id": 7}, {"id": 8}, {"id": 9}', "5 categories, but the model has 3"),
    ],
)
def test_labels_that_do_not_fit_are_refused(pictures, labels, old, new, message):
    labels.write_text(labels.read_text().replace(old, new))
    model = detector(*undecoded(3))
    with pytest.raises(requant.SamplesError, match=message):
        requant.compare(model, model, pictures, labels=labels, **OPTIONS)


@pytest.mark.parametrize(
    ("classes", "ids"),
    [(3, [1, 3, 7]), (2, [3, 7]), (4, [0, 1, 3, 7]), (7, range(1, 8)), (8, range(8))],
)
def test_the_number_of_classes_tells_their_categories(classes, ids):
    used = [Annotation(image_id=0, category_id=3, bbox=(0, 0, 1, 1))]
    assert list(BoxLabels("", [], [], used, CATEGORIES).category_ids(classes)) == list(ids)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox", "letterbox-top-left"])
@pytest.mark.parametrize("size", [(400, 200), (200, 300)])
def test_a_box_maps_back_to_where_it_was_drawn(resize, size):
    pixels = np.zeros((*size[::-1], 1), np.uint8)
    pixels[90:150, 80:160] = 255
    frame, options = Frame(HEIGHT, WIDTH, 1), SampleOptions(resize=resize, pad=114)
    fitted = frame.fit(pixels, options)[..., 0]
    lit = np.argwhere(fitted > 127)[:, ::-1]
    shares = frame.placement(size, options).shares(np.array([lit.min(axis=0), lit.max(axis=0) + 1]))
    assert_allclose(shares * size, [[80, 90], [160, 150]], atol=2.5)
    assert fitted[-1, -1] == (114 if "letterbox" in resize else 0)


def test_a_box_vouches_for_one_detection_of_its_own_class():
    def boxes(*classes):
        return Boxes(
            np.tile([0, 0, 9, 9], (len(classes), 1)), np.ones(len(classes)), np.array(classes)
        )

    assert boxes(0, 0, 1).count_in(boxes(0, 2)) == 1


def test_boxes_come_from_the_run_that_measures_the_outputs(pictures, monkeypatch):
    counts, run = [], ModelPair.run

    def counting(pair, batch, first):
        counts.append(len(batch["x"]))
        return run(pair, batch, first)

    monkeypatch.setattr(ModelPair, "run", counting)
    comparison = requant.compare(detector(rows(3, 3)), detector(rows(2, 3)), pictures, **OPTIONS)
    assert comparison.detections.survived == 4
    assert sum(counts) == 2
