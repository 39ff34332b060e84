"""What a folder of generated C says of itself: its prefix, its target, and the model behind it."""

import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from requant.options import Prefix
from requant.support.errors import ModelError
from requant.support.files import read_file

_MANIFEST = "requant.json"


def is_c_folder(path: Path) -> bool:
    return os.path.lexists(path / _MANIFEST)


class CFolder(BaseModel, frozen=True):
    name: Prefix
    target: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(read_file(path / _MANIFEST))
        except ValidationError:
            raise ModelError(
                f"{path / _MANIFEST}: it is damaged. Write the folder again."
            ) from None

    @property
    def model_file(self) -> str:
        return f"{self.name}.tflite"

    def files(self, tflite: bytes) -> dict[str, bytes]:
        return {_MANIFEST: f"{self.model_dump_json(indent=2)}\n".encode(), self.model_file: tflite}
