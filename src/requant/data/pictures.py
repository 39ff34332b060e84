"""Pictures of any mode and size, as the pixels that an input wants."""

import logging
import warnings
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from requant.ir import Array, Shape
from requant.options import SampleOptions
from requant.support import extras
from requant.support.errors import SamplesError, UsageError

_FORMATS = {
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "HEIF": (".heic", ".heif"),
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
_LETTERBOXES = ("letterbox", "letterbox-top-left")
_BILINEAR = Image.Resampling.BILINEAR


class Placement(NamedTuple):
    """A box of a picture is scaled to a size, and laid at a corner in the input. x comes first."""

    original: tuple[int, int]
    box: tuple[float, float, float, float]
    size: tuple[int, int]
    corner: tuple[int, int]

    def shares(self, points: Array) -> Array:
        """Where points of the input lie in the picture, from 0 to 1."""
        start, end = np.reshape(self.box, (2, 2))
        pixels = start + (points - self.corner) / self.size * (end - start)
        return np.asarray(pixels / self.original).clip(0, 1)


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

    def fit(self, pixels: Array, options: SampleOptions) -> Array:
        """An array of [height, width, channels], at this size and in this order of axes."""
        if pixels.shape != self.shape:
            are_bytes = pixels.dtype == np.uint8
            if are_bytes and options.pad not in range(256):
                raise UsageError(f"--pad cannot be {options.pad:g}. Give a pixel, from 0 to 255.")
            exact = pixels if are_bytes and not options.no_antialias else pixels.astype(np.float32)
            planes = map(Image.fromarray, np.moveaxis(exact, 2, 0))
            pixels = np.stack([np.asarray(self._resize(each, options)) for each in planes], axis=2)
            pixels = np.rint(pixels).astype(np.uint8) if are_bytes else pixels
        return np.moveaxis(pixels, 2, 0) if self.channels_first else pixels

    def placement(self, size: Shape, options: SampleOptions) -> Placement:
        """For a picture of this width and height."""
        width, height = size
        ratios = self.width / width, self.height / height
        box, scaled = (0.0, 0.0, float(width), float(height)), (self.width, self.height)
        if options.resize == "crop":
            left = max(width - self.width / max(ratios), 0) / 2
            top = max(height - self.height / max(ratios), 0) / 2
            box = (left, top, width - left, height - top)
        elif options.resize in _LETTERBOXES:
            scaled = (max(round(width * min(ratios)), 1), max(round(height * min(ratios)), 1))
        centred = ((self.width - scaled[0]) // 2, (self.height - scaled[1]) // 2)
        corner = (0, 0) if options.resize == "letterbox-top-left" else centred
        return Placement((width, height), box, scaled, corner)

    def _resize(self, plane: Image.Image, options: SampleOptions) -> Image.Image:
        _, box, size, corner = self.placement(plane.size, options)
        if options.no_antialias:  # Unlike resize, transform reads only the four nearest pixels.
            scaled = plane.transform(size, Image.Transform.EXTENT, box, _BILINEAR)
        else:
            scaled = plane.resize(size, _BILINEAR, box)
        pad = options.pad if plane.mode == "F" else int(options.pad)
        canvas = Image.new(plane.mode, (self.width, self.height), pad)
        canvas.paste(scaled, corner)
        return canvas


def read_picture(path: Path, channels: int) -> Array:
    """Upright, as [height, width, channels]: in uint8, or in float32 if it has more bits."""
    if path.suffix.lower() in _FORMATS["HEIF"]:
        extras.require("pillow_heif", extra="heic", purpose=f"Reading {path}")
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, "r", formats) as stored:
            white = _stated_white(stored)
            picture = ImageOps.exif_transpose(stored)
            if picture.mode == "P":
                picture = picture.convert("RGBA")
    except Exception as error:  # Pillow's decoders raise nearly every kind
        raise SamplesError(
            f"{path}: cannot read it as a picture ({error}). Remove it, or save it again."
        ) from None
    if picture.mode.startswith(("I", "F")):
        grey = np.asarray(picture, np.float32)[..., None]
        # Pillow stretches a PGM file's values to 16 bits.
        grey = np.rint(grey * (white / 65535)) if stored.format == "PPM" and white else grey
        return np.repeat(grey, channels, axis=2)
    if white > 255:
        raise SamplesError(
            f"{path}: its colours have more than 8 bits, and Pillow would drop the rest. "
            "Save the pictures with 8 bits, or as .npy."
        )
    return np.asarray(picture.convert(_MODES[channels])).reshape(picture.height, -1, channels)


def _stated_white(picture: ImageFile.ImageFile) -> int:
    """The largest value that a file may hold, or 0, as its header tells the decoder."""
    for decoder, _, _, settings in picture.tile:
        if decoder.startswith("ppm") and isinstance(settings, tuple):
            return int(settings[-1] or 0)
        if picture.format != "BMP" and ";16" in str(settings):  # there, 16 bits hold all colours
            return 65535
    return 0
