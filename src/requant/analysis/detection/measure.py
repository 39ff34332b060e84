"""Holding the boxes of both forms of a detector against each other and the labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant.analysis.detection.boxes import Boxes
from requant.analysis.detection.heads import Head, Subject, find_head
from requant.data import Samples
from requant.data.boxes import Annotation, BoxLabels
from requant.data.pictures import Frame, read_picture
from requant.ir import Batch, DType, Graph
from requant.options import Decoder, HeadName, SampleOptions
from requant.runtime.base import Runtime, RuntimeFactory, laid_out, pair_ports, run_real, stored
from requant.support.errors import UsageError

_SURE = 0.25
"""The score at which a box counts as a detection, as YOLO's tools have it."""


@dataclass(frozen=True)
class Detecting:
    """What the user told of a detector."""

    head: HeadName | Decoder | None = None
    labels: BoxLabels | None = None


@dataclass(frozen=True)
class MeanPrecision:
    quantized: float
    float: float  # last, since it hides the type of that name


@dataclass(frozen=True)
class Detections:
    head: str
    min_score: float
    float: int
    quantized: int
    survived: int
    """Those of the float model that the quantized one has too."""
    map: MeanPrecision | None = None
    map50: MeanPrecision | None = None


class BoxObserver:
    """Gathers both models' boxes. `tail` finishes the float model's outputs that `twins` name."""

    def __init__(
        self,
        head: Head,
        tail: Graph,
        load: RuntimeFactory,
        twins: Mapping[str, str],
        samples: Samples,
        labels: BoxLabels | None,
        frame: Frame,
        options: SampleOptions,
    ) -> None:
        self._head, self._tail, self._twins, self._samples = head, tail, twins, samples
        self._labels, self._frame, self._options = labels, frame, options
        self._ids = labels.category_ids(head.classes) if labels else ()
        self._finish = load(tail) if tail.nodes else None
        self._floats, self._ours = list[Boxes](), list[Boxes]()

    def add(self, expected: Batch, actual: Batch) -> None:
        """Each model's real values on the next samples, by the quantized one's ports."""
        self._floats += self._decoded(expected)
        self._ours += self._decoded(actual)

    def detections(self) -> Detections:
        floats, ours = (side[: self._samples.row_count] for side in (self._floats, self._ours))
        counts, labels = _survival(self._head, floats, ours), self._labels
        if not labels:
            return counts
        return _with_precision(counts, labels, self._ids, floats, ours, self._frame, self._options)

    def _decoded(self, outputs: Batch) -> Iterator[Boxes]:
        batch = {
            twin: laid_out(outputs[port], self._tail.inputs[twin].shape)
            for port, twin in self._twins.items()
        }
        if finish := self._finish:
            codes = {port: stored(batch[port], type) for port, type in finish.inputs.items()}
            batch = run_real(finish, codes, finish.inputs)
        for values in zip(*_by_picture(batch, self._samples).values(), strict=True):
            yield self._head.decode(dict(zip(batch, values, strict=True)))


def box_observer(
    whole: Graph,
    cut: Graph,
    load: RuntimeFactory,
    quantized: Runtime,
    samples: Samples,
    told: Detecting,
) -> BoxObserver | None:
    """None for a model that is no detector. `cut` is `whole` with the outputs of `quantized`."""
    columns = [each for each in samples.columns.values() if each.port.frame]
    frame = columns[0].port.frame if len(columns) == 1 and not whole.states else None
    head = _head(whole, load, frame, samples, told) if frame else None
    tail = _tail(whole, cut) if head else None
    if not (frame and head and tail):
        if told.head or told.labels:
            raise UsageError(
                "No boxes can be read from these models. Both must take one picture, keep no "
                "state, and give the same head. Name that with --detector, which in Python "
                "also takes a function."
            )
        return None
    twins = pair_ports(cut.output_types, quantized.outputs, "outputs")
    return BoxObserver(head, tail, load, twins, samples, told.labels, frame, columns[0].options)


def _head(
    graph: Graph, load: RuntimeFactory, frame: Frame, samples: Samples, told: Detecting
) -> Head | None:
    outputs = graph.outputs.values()
    has_boxes = told.head or any(y.rank == 3 for y in outputs)
    is_batched = all(samples.rows_per_run in (1, *y.shape[:1]) for y in outputs)
    if not (has_boxes and is_batched) or any(y.dtype is DType.FOREIGN for y in outputs):
        return None
    some = _by_picture(run_real(load(graph), samples.glimpse(), samples.input_types), samples)
    categories = len(told.labels.categories) if told.labels else None
    return find_head(Subject(graph, frame, some, categories), told.head)


def _by_picture(batch: Batch, samples: Samples) -> Batch:
    """With one axis for the runs and the model's own batch, where an output has that."""
    return {
        port: np.concatenate(values) if values.shape[1:2] == (samples.rows_per_run,) else values
        for port, values in batch.items()
    }


def _tail(whole: Graph, cut: Graph) -> Graph | None:
    """What the device must compute itself where outputs were split or cut, if they suffice."""
    known, nodes = set(cut.outputs.values()), []
    needed = set(whole.outputs.values()) - known
    for node in reversed(whole.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed |= set(node.inputs) - known
    if not needed.isdisjoint(whole.inputs.values()):
        return None
    return Graph(cut.outputs, tuple(reversed(nodes)), whole.outputs)


def _survival(head: Head, floats: Sequence[Boxes], ours: Sequence[Boxes]) -> Detections:
    before, after = ([each.above(_SURE) for each in side] for side in (floats, ours))
    survived = sum(map(Boxes.count_in, before, after))
    return Detections(head.name, _SURE, sum(map(len, before)), sum(map(len, after)), survived)


def _with_precision(
    counts: Detections,
    labels: BoxLabels,
    ids: Sequence[int],
    floats: Sequence[Boxes],
    ours: Sequence[Boxes],
    frame: Frame,
    options: SampleOptions,
) -> Detections:
    from requant.analysis.detection.precision import mean_precisions

    sizes = [read_picture(file, frame.channels).shape[1::-1] for file in labels.files]

    def annotations(side: Sequence[Boxes]) -> Iterator[tuple[Annotation, float]]:
        for boxes, picture, size in zip(side, labels.pictures, sizes, strict=True):
            if boxes.classes.max(initial=0) >= len(ids):
                raise UsageError(
                    f"{labels.origin}: it has no category for the class {boxes.classes.max()}. "
                    "Number the classes from 0, in the order of the categories' ids."
                )
            # The files may be smaller copies of the pictures that were labelled.
            shares = frame.placement(size, options).shares(boxes.corners.reshape(-1, 2))
            corners = (shares * (picture.width, picture.height)).reshape(-1, 4)
            corners[:, 2:] -= corners[:, :2]
            for box, score, number in zip(corners, boxes.scores, boxes.classes, strict=True):
                found = Annotation(image_id=picture.id, category_id=ids[number], bbox=tuple(box))
                yield found, float(score)

    before, after = (mean_precisions(labels, list(annotations(side))) for side in (floats, ours))
    overall, at_half = map(MeanPrecision, after, before)
    return replace(counts, map=overall, map50=at_half)
