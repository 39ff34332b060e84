"""Recordings, cut or padded to the length of the waveform that an input takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from requant.data.preprocessing import Fitted, InputPort, squeezed
from requant.ir import Array, DType
from requant.options import SampleOptions
from requant.support import extras
from requant.support.diagnostics import note
from requant.support.errors import SamplesError, UsageError
from requant.support.limits import MAX_DECOMPRESSED_BYTES

if TYPE_CHECKING:
    from soundfile import SoundFile

SUFFIXES = frozenset({".flac", ".wav"})
_FORMATS = ("FLAC", "RF64", "WAV", "WAVEX")
_FEWEST_FRAMES, _MOST_CHANNELS = 64, 8
_FULL_SCALES = (2**15 - 1, 2**15)


def read_recordings(paths: Sequence[Path], port: InputPort, options: SampleOptions) -> list[Fitted]:
    length, channels = _waveform(paths[0], port)
    hop = options.hop or length
    if np.isin(options.std or 1, _FULL_SCALES).any():
        raise UsageError("Sound is read from -1 to 1 already. Leave --std out.")
    rates: dict[int, Path] = {}
    recordings = []
    for path in paths:
        with _opened(path) as file:
            rate, frames = file.samplerate, file.frames
            _check_header(path, frames, file.channels, channels)
        rates.setdefault(rate, path)
        if len(rates) > 1:
            raise SamplesError(
                f"{path}: its sample rate is {rate} Hz, but that of {paths[0]} is "
                f"{next(iter(rates))} Hz. Resample them all to the rate that the model takes."
            )
        # A last window counts if at least half of what it adds is sound.
        count = max(1 + (frames - length + min(hop, length) // 2) // hop, 1)
        recordings.append(_windows(path, frames, range(0, count * hop, hop), port))
    note(f"Sound at {rate} Hz was cut or padded into windows of {1000 * length / rate:.0f} ms.")
    return recordings


def _waveform(path: Path, port: InputPort) -> tuple[int, int]:
    """The frames and the channels that the input takes."""
    length, *channels = sorted(squeezed(port.row), reverse=True) or [1]
    if length < _FEWEST_FRAMES or len(channels) > 1 or max(channels, default=1) > _MOST_CHANNELS:
        raise SamplesError(
            f"{path}: {port} is no waveform. Compute its features as in training, "
            "and give them as .npy or .npz."
        )
    return length, port.row_size // length


def _check_header(path: Path, frames: int, found: int, wanted: int) -> None:
    if not frames:
        raise SamplesError(f"{path}: there is no sound in it. Remove it.")
    if 4 * frames * found > MAX_DECOMPRESSED_BYTES:
        raise SamplesError(
            f"{path}: it states no length, or one over the limit of "
            f"{MAX_DECOMPRESSED_BYTES >> 30} GB. Save it again, in shorter files."
        )
    if wanted == 1 and found > 1:
        note("The channels of the sound were averaged, as the model takes one.")
    elif found != wanted:
        raise SamplesError(
            f"{path}: it has {found} channel(s), but the model takes {wanted}. "
            "Give it recordings with as many."
        )


def _windows(path: Path, frames: int, starts: range, port: InputPort) -> Fitted:
    length, channels = _waveform(path, port)
    takes_pcm = port.type.dtype is DType.INT16 and port.type.quantization is None

    def window(file: "SoundFile", start: int) -> Array:
        file.seek(start)
        sound: Array = file.read(length, "float32", always_2d=True)
        if len(sound) < min(length, frames - start):
            raise SamplesError(f"{path}: the file is cut off. Copy or save it again.")
        sound = sound.mean(axis=1, keepdims=True) if channels == 1 else sound
        sound = np.pad(sound, ((0, length - len(sound)), (0, 0)))
        return (sound if squeezed(port.row)[0] == length else sound.T).reshape(port.row)

    def rows(start: int, stop: int) -> Array:
        with _opened(path) as file:
            sound = np.stack([window(file, each) for each in starts[start:stop]])
        return np.clip(np.rint(sound * 2**15), -(2**15), 2**15 - 1) if takes_pcm else sound

    return Fitted(str(path), np.dtype(np.float32), len(starts), rows)


@contextmanager
def _opened(path: Path) -> Iterator["SoundFile"]:
    extras.require("soundfile", extra="sound", purpose=f"Reading {path}")
    import soundfile

    try:
        with soundfile.SoundFile(path) as file:
            if file.format not in _FORMATS:
                raise SamplesError(f"{path}: it holds {file.format}. Save it as WAV or FLAC.")
            yield file
    except soundfile.LibsndfileError as error:
        raise SamplesError(
            f"{path}: cannot read it as sound ({error.error_string.rstrip('.')}). "
            "Remove it, or save it again."
        ) from None
