"""A quick look at a few of a float graph's tensors, before calibration."""

from collections.abc import Iterable, Iterator

from requant.data import Samples
from requant.ir import Batch, Graph
from requant.runtime.floating import FloatRunner

_MOST_SAMPLES = 32


def tapped(graph: Graph, names: Iterable[str], samples: Samples) -> Iterator[Batch]:
    """The named tensors for one sample at a time, of some that are spread over all."""
    runner = FloatRunner(graph.with_outputs({name: graph.by_name[name] for name in names}))
    for index in range(0, len(samples), -(-len(samples) // _MOST_SAMPLES)):
        yield runner.run(samples.read(index, index + 1), index)
