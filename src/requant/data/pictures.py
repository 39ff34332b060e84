"""Pictures of any mode and size, as the pixels from 0 to 255 that an input wants."""

import logging
import warnings
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from requant.data.arrays import Piece
from requant.ir import Array, Shape
from requant.options import Resizing
from requant.support.diagnostics import note
from requant.support.errors import SamplesError

_FORMATS = {
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "JPEG": (".jfif", ".jpeg", ".jpg"),
    "PNG": (".png",),
    "PPM": (".pbm", ".pgm", ".pnm", ".ppm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
}
SUFFIXES = frozenset(chain.from_iterable(_FORMATS.values()))
# Pillow logs what it then raises, and Python would print that for want of a handler.
logging.getLogger("PIL").addHandler(logging.NullHandler())

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Frame:
    """The picture that an input takes."""

    height: int
    width: int
    channels: int
    channels_first: bool = False

    @staticmethod
    def of(shape: Shape) -> "Frame | None":
        match shape:
            case (_, height, width, channels) if channels in _MODES:
                return Frame(height, width, channels)
            case (_, channels, height, width) if channels in _MODES:
                return Frame(height, width, channels, channels_first=True)
            case (1, height, width):
                return Frame(height, width, 1)
        return None

    @property
    def shape(self) -> Shape:
        return (self.height, self.width, self.channels)

    def piece(self, path: Path, resizing: Resizing | None) -> Piece:
        def load() -> Array:
            return self._pixels(_decode(path).convert(_MODES[self.channels]), resizing)

        return Piece(str(path), self.shape, np.dtype(np.uint8), load)

    def resize(self, pixels: Array, resizing: Resizing) -> Array:
        """An array of [height, width, channels] at this size, in its own type."""
        exact = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        planes = [Image.fromarray(plane) for plane in np.moveaxis(exact, 2, 0)]
        return np.stack([np.asarray(self._fit(plane, resizing)) for plane in planes], axis=2)

    def _pixels(self, picture: Image.Image, resizing: Resizing | None) -> Array:
        if resizing is None and picture.size != (self.width, self.height):
            note(
                f"Pictures were stretched to {self.width}x{self.height}; "
                "--resize crop or letterbox keeps their proportions."
            )
        return np.asarray(self._fit(picture, resizing or "stretch")).reshape(self.shape)

    def _fit(self, picture: Image.Image, resizing: Resizing) -> Image.Image:
        size, bilinear = (self.width, self.height), Image.Resampling.BILINEAR
        if picture.size == size:
            return picture
        if resizing == "crop":
            return ImageOps.fit(picture, size, bilinear)
        if resizing == "stretch":
            return picture.resize(size, bilinear)
        ratio = min(self.width / picture.width, self.height / picture.height)
        width, height = (max(round(length * ratio), 1) for length in picture.size)
        canvas = Image.new(picture.mode, size)
        corner = ((self.width - width) // 2, (self.height - height) // 2)
        canvas.paste(picture.resize((width, height), bilinear), corner)
        return canvas


def _decode(path: Path) -> Image.Image:
    """The picture upright, with 8 bits a channel."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, "r", [*_FORMATS]) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode == "P":
                picture = picture.convert("RGBA")
    except Exception as error:  # Pillow's decoders raise nearly every kind
        raise SamplesError(
            f"{path}: cannot read it as a picture ({error}). Remove it, or save it again."
        ) from None
    if picture.mode == "F":
        raise SamplesError(f"{path}: float pixels have no agreed range. Save them as .npy.")
    if picture.mode.startswith("I"):
        # Pillow's own conversion would clip 16-bit grey at 255.
        grey = np.clip(np.asarray(picture) / 257, 0, 255)
        return Image.fromarray(np.rint(grey).astype(np.uint8))
    return picture
