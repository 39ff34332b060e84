"""Reading boxes from a model's outputs: the common heads, and telling which one a model has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant import ops
from requant.analysis.detection.boxes import Boxes
from requant.data.pictures import Frame
from requant.formats.tflite.carried import detected_classes
from requant.ir import Array, Batch, Graph, Value, is_a
from requant.options import Decoder, HeadName
from requant.support.diagnostics import note
from requant.support.errors import UsageError

_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
"""The strides of a YOLO's levels."""
_ANCHORS_A_CELL = 3
_COCO_CLASSES = 80
_SLACK = 0.05
"""How far rounding to codes may take a probability beyond 0 and 1."""
_OWN_DECODER = "In Python, detector= takes a function that decodes any head."


@dataclass(frozen=True)
class Head:
    name: str
    decode: Callable[[Batch], Boxes]
    """From one picture's outputs, in real values and without the batch axis."""
    classes: int | None


@dataclass(frozen=True, eq=False)
class Subject:
    """A float model, and what it gives for a few pictures."""

    graph: Graph
    frame: Frame
    outputs: Batch
    """With an axis of pictures in place of the batch axis."""
    categories: int | None
    """How many the labels have."""


def find_head(subject: Subject, named: HeadName | Decoder | None) -> Head | None:
    """Unless one is named, only a head that the outputs leave no doubt about."""
    if callable(named):
        return Head("custom", partial(_call, named), None)
    heads = [*_post_processed(subject), *_yolos(subject), *_ssds(subject)]
    if named:
        if head := next((each for each in heads if each.name == named), None):
            return head
        shapes = ", ".join(f"{port} {list(y.shape)}" for port, y in subject.graph.outputs.items())
        raise UsageError(
            f"The outputs ({shapes}) are not the decoded boxes and the probabilities of the "
            f"head {named}. {_OWN_DECODER}"
        )
    likely = [head for head in heads if _is_likely(head, subject)]
    counted = [head for head in likely if head.classes == (subject.categories or _COCO_CLASSES)]
    for choice in (likely, counted):
        if len(choice) == 1:
            return choice[0]
    if likely:
        flags = " or ".join(f"--detector {head.name}" for head in likely)
        note(f"The model looks like a detector. To compare its detections, pass {flags}.")
    return None


def _is_likely(head: Head, subject: Subject) -> bool:
    """A YOLO is known by having a row for each place on its grid."""
    if not head.name.startswith("yolo"):
        return True
    if min(subject.frame.height, subject.frame.width) < _PYRAMIDS[0][-1]:
        return False
    (output,) = subject.outputs.values()
    per_cell = _ANCHORS_A_CELL if head.name == "yolov5" else 1
    if head.name != "yolov8" and _grid(subject.frame, output.shape[2]) is not None:
        return False
    grids = (_grid(subject.frame, length / per_cell) for length in output.shape[1:])
    return any(grid is not None for grid in grids)


def _call(decoder: Decoder, outputs: Batch) -> Boxes:
    answer = decoder(dict(outputs))
    try:
        corners, scores, classes = (np.asarray(each, np.float64) for each in answer)
        is_sound = scores.shape == classes.shape == (len(corners),) and not (classes % 1).any()
        if is_sound and (classes >= 0).all():
            return Boxes(corners.reshape(len(corners), 4), scores, classes.astype(int)).above(0)
    except (TypeError, ValueError):
        pass
    raise UsageError(
        "The detector must return boxes as [N, 4], scores as [N], and class numbers as [N]."
    )


def _post_processed(subject: Subject) -> Iterator[Head]:
    """TFLite's own operator, whose results may stand at the ports in any order."""
    ports = {_behind_casts(value): port for port, value in subject.graph.outputs.items()}
    for node in subject.graph.nodes:
        classes = detected_classes(node.op.payload) if is_a(node, ops.Opaque) else None
        if classes and all(each in ports for each in node.outputs):
            names = [ports[each] for each in node.outputs]
            yield Head("ssd", partial(_read_list, names, subject.frame), classes)


def _behind_casts(value: Value) -> Value:
    while is_a(node := value.producer, ops.Quantize, ops.Dequantize):
        value = node.input
    return value


def _read_list(ports: list[str], frame: Frame, outputs: Batch) -> Boxes:
    boxes, classes, scores, count = (outputs[port] for port in ports)
    used = slice(round(float(count)))
    corners = boxes[used][:, [1, 0, 3, 2]] * _extent(frame)
    return Boxes(corners, scores[used], np.rint(classes[used]).astype(int)).above(0)


def _yolos(subject: Subject) -> Iterator[Head]:
    """A row has a centre, a size, a score for any object (not in v8), and one for each class."""
    (port, output), *others = subject.outputs.items()
    if others or output.ndim != 3:
        return
    may_be_transposed = (
        output.shape[1] < output.shape[2] and _grid(subject.frame, output.shape[1]) is None
    )
    for is_transposed in (True, False) if may_be_transposed else (False,):
        rows = output.swapaxes(1, 2) if is_transposed else output
        if rows.shape[2] < 5 or not _are_probabilities(rows[..., 4:]):
            continue
        grid = _grid(subject.frame, rows.shape[1])
        is_raw = grid is not None and not _follows(rows[..., 0], grid[:, 0] * grid[:, 2])
        unit = _unit(rows[..., :2], subject.frame)
        for name in ("yolox",) if is_raw else ("yolov5", "yolox", "yolov8"):
            first_class = 4 if name == "yolov8" else 5
            if classes := rows.shape[2] - first_class:
                yolo = _Yolo(port, is_transposed, first_class, grid if is_raw else None, unit)
                yield Head(name, yolo.decode, classes)
        return


@dataclass(frozen=True, eq=False)
class _Yolo:
    port: str
    is_transposed: bool
    first_class: int
    grid: Array | None
    """Where the model leaves the decoding to its user, as YOLOX may."""
    unit: Array

    def decode(self, outputs: Batch) -> Boxes:
        rows = outputs[self.port].T if self.is_transposed else outputs[self.port]
        if self.grid is None:
            centres, sizes = np.hsplit(rows[:, :4] * self.unit, 2)
        else:
            cells, strides = self.grid[:, :2], self.grid[:, 2:]
            centres = (rows[:, :2] + cells) * strides
            sizes = np.exp(rows[:, 2:4].clip(max=20)) * strides
        any_object = rows[:, 4 : self.first_class].prod(axis=1, keepdims=True)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
        return Boxes.of_candidates(corners, rows[:, self.first_class :] * any_object)


def _grid(frame: Frame, cells: float) -> Array | None:
    """The column, row and stride of each cell of the pyramid that has so many."""
    for strides in _PYRAMIDS:
        levels = [(-(-frame.height // s), -(-frame.width // s), s) for s in strides]
        if sum(height * width for height, width, _ in levels) == cells:
            return np.array([(x, y, s) for h, w, s in levels for y, x in np.ndindex(h, w)])
    return None


def _follows(centres: Array, cells: Array) -> bool:
    """Decoded centres move with their cells, and offsets from them do not."""
    means = centres.mean(axis=0)
    return bool(means.std() and cells.std() and np.corrcoef(means, cells)[0, 1] > 0.7)


def _ssds(subject: Subject) -> Iterator[Head]:
    """One output of corners, and one of scores. Nothing tells whether x or y comes first."""
    if len(subject.outputs) != 2:
        return
    ports = list(subject.outputs)
    for boxes, scores in (ports, ports[::-1]):
        corners, chances = subject.outputs[boxes], subject.outputs[scores]
        fits = chances.ndim == 3 and corners.shape[1:] in [
            (chances.shape[1], *rest) for rest in ((4,), (1, 4))
        ]
        if not (fits and _are_probabilities(chances)):
            continue
        if np.mean(corners[..., 2:] >= corners[..., :2]) > 0.95:
            unit = _unit(corners, subject.frame)
            # A softmax's first class is the background, which most boxes show.
            first = int(chances.shape[2] > 1 and chances[..., 0].mean() > 0.5)
            for name, order in (("ssd", [1, 0, 3, 2]), ("ssd-xyxy", [0, 1, 2, 3])):
                decode = partial(_read_ssd, boxes, scores, order, unit, first)
                yield Head(name, decode, chances.shape[2] - first)
            return


def _read_ssd(
    boxes: str, scores: str, order: list[int], unit: Array, first: int, outputs: Batch
) -> Boxes:
    corners = outputs[boxes].reshape(-1, 4)[:, order] * unit
    return Boxes.of_candidates(corners, outputs[scores][:, first:])


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= -_SLACK and values.max() <= 1 + _SLACK)


def _unit(places: Array, frame: Frame) -> Array:
    """Exports give places either in pixels or as shares of the picture."""
    return _extent(frame) if np.median(places) < 2 else np.ones(4)


def _extent(frame: Frame) -> Array:
    return np.array([frame.width, frame.height] * 2)
