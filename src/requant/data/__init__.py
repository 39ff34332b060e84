"""Samples as people keep them, read as a model's inputs want them.

`read_source` finds what a path or a Python object holds, without loading it. `open_samples` fits
that to a graph's inputs. Values are read, checked and converted a batch at a time.
"""

from requant.data.arrays import Source
from requant.data.binding import open_samples
from requant.data.samples import Samples
from requant.data.sources import SamplesLike, read_source
from requant.options import Resizing, SampleOptions

__all__ = [
    "Resizing",
    "SampleOptions",
    "Samples",
    "SamplesLike",
    "Source",
    "open_samples",
    "read_source",
]
