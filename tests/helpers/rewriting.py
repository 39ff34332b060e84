"""Checking that a pass keeps a float graph's meaning."""

from numpy.testing import assert_allclose

from requant import ops
from requant.ir import verify
from requant.passes.batch import with_batch_size
from tests.helpers.tflite_files import noise


def names(graph):
    return [node.op.name for node in graph.nodes]


def rewritten(b, result, transform, *, gain=4, tolerance=1e-4, open_batch=()):
    """The graph that `transform` makes of the one that computes `result`."""
    graph = b.finish({"y": result}, open_batch=open_batch)
    after = verify(transform(graph))
    assert after.open_batch == graph.open_batch
    for size in (1, 5) if open_batch else (1,):
        old, new = with_batch_size(graph, size), with_batch_size(after, size)
        ports = enumerate(old.inputs.items())
        sample = {port: gain * noise(*value.shape, seed=seed) for seed, (port, value) in ports}
        found, expected = ops.evaluate(new, sample)["y"], ops.evaluate(old, sample)["y"]
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    return after
