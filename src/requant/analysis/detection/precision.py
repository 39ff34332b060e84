"""Mean average precision, by COCO's own tools."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from requant.data.boxes import Annotation, BoxLabels


def mean_precisions(
    labels: BoxLabels, found: Sequence[tuple[Annotation, float]]
) -> tuple[float, float]:
    """Of these detections with their scores: over IoUs from 0.5 to 0.95, and at 0.5."""
    truth = [(each, 1.0) for each in labels.annotations]
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(labels, truth), _as_coco(labels, found), "bbox")
        settings = evaluation.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    table = evaluation.eval["precision"]  # by IoU first; -1 for a category without objects
    return float(table[table >= 0].mean()), float(table[0][table[0] >= 0].mean())


def _as_coco(labels: BoxLabels, boxes: Sequence[tuple[Annotation, float]]) -> COCO:
    numbers: Mapping[int | str, int] = {each.id: i for i, each in enumerate(labels.pictures)}
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in numbers.values()],
        "categories": [{"id": each} for each in labels.categories],
        "annotations": [
            {
                "id": number,
                "image_id": numbers[box.image_id],
                "category_id": box.category_id,
                "bbox": list(box.bbox),
                "area": box.bbox[2] * box.bbox[3],
                "iscrowd": box.iscrowd,
                "score": score,
            }
            for number, (box, score) in enumerate(boxes, start=1)
        ],
    }
    coco.createIndex()
    return coco
