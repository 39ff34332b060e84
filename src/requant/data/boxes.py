"""The objects in each picture, from a JSON file in COCO's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from requant.data import pictures
from requant.data.labels import name_tails
from requant.support.errors import SamplesError
from requant.support.files import read_file


class Picture(BaseModel, frozen=True):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class Annotation(BaseModel, frozen=True):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    """Left, top, width and height, in pixels."""
    iscrowd: bool = False


class _Category(BaseModel, frozen=True):
    id: int


class _Instances(BaseModel, frozen=True):
    images: list[Picture]
    annotations: list[Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class BoxLabels:
    origin: Path
    files: Sequence[Path]
    pictures: Sequence[Picture]
    """One for each of the files."""
    annotations: Sequence[Annotation]
    categories: Sequence[int]
    """In rising order."""

    def category_ids(self, classes: int | None) -> Sequence[int]:
        """The category of each class. Their number tells how a model's training counted them."""
        ids = self.categories
        if classes in (None, len(ids)):
            return ids
        if classes == len(ids) - 1 and all(a.category_id != ids[0] for a in self.annotations):
            return ids[1:]  # Roboflow lists a parent of all the others first.
        if classes == len(ids) + 1:
            return [ids[0] - 1, *ids]  # the background
        if classes in (ids[-1], ids[-1] + 1):
            return range(ids[-1] + 1 - classes, ids[-1] + 1)  # COCO's own 90, gaps and all
        raise SamplesError(
            f"{self.origin}: it has {len(ids)} categories, but the model has {classes} classes. "
            "List all the categories that it was trained on, or check --detector."
        )


def read_boxes(path: Path, files: Sequence[Path]) -> BoxLabels:
    """What the file says of these pictures. It may describe others too."""
    try:
        stored = _Instances.model_validate_json(read_file(path, SamplesError))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "at its top"
        raise SamplesError(
            f"{path}: it is not in COCO's format ({place}: {first['msg']}). "
            "Give its images, annotations and categories."
        ) from None
    if not files or files[0].suffix.lower() not in pictures.SUFFIXES:
        raise SamplesError(f"{path}: it labels pictures by name. Give their folder as the samples.")
    by_name: dict[str, list[Picture]] = {}
    for picture in stored.images:
        for tail in name_tails(picture.file_name)[:-1]:
            by_name.setdefault(tail, []).append(picture)
    chosen = []
    for file in files:
        found = next((by_name[t] for t in name_tails(file.as_posix()) if t in by_name), [])
        if len(found) != 1:
            problem = "several images" if found else "no image"
            raise SamplesError(f"{path}: it lists {problem} for {file}. Give each picture one.")
        chosen += found
    wanted = {picture.id for picture in chosen}
    annotations = [each for each in stored.annotations if each.image_id in wanted]
    categories = sorted({each.id for each in stored.categories})
    if not any(each.category_id in categories and not each.iscrowd for each in annotations):
        raise SamplesError(
            f"{path}: it has no object in these pictures. Add some, or leave it out."
        )
    return BoxLabels(path, files, chosen, annotations, categories)
