"""Real models lower whole, and keep their answers."""

import numpy as np
import pytest

from requant.data.samples import noise
from requant.formats.loading import load_model
from requant.runtime.litert import LiteRTRuntime
from requant.support.diagnostics import collect_remarks
from requant.targets.hexagon import Simulator, to_hexagon
from requant.targets.hexagon.ranges import unsigned
from tests.helpers import needs


def both_outputs(name, make_batch):
    graph = load_model(needs.corpus(f"models/{name}.tflite")).graph()
    with collect_remarks():
        simulator = Simulator(to_hexagon(graph))
    batch = make_batch(graph)
    (expected,) = LiteRTRuntime(graph, 1).run(batch).values()
    (found,) = simulator.run({port: unsigned(codes) for port, codes in batch.items()}).values()
    return found.astype(int), unsigned(expected).astype(int)


@pytest.mark.parametrize(
    "name",
    [
        "kws_dscnn_ref_int8",
        "vww_mobilenetv1_ref_int8",
        "ad01_autoencoder_ref_int8",
        "mobilenet_v2_224_int8",
        "mobilenet_v2_224_qat_uint8",
    ],
)
def test_a_model_lowers_whole_and_stays_near_litert(name):
    """On MobileNetV2, LiteRT's own two sets of kernels are 0.14 of the spread apart."""
    found, expected = both_outputs(name, lambda graph: noise(graph.input_types, 1))
    assert np.sqrt(np.mean(np.square(found - expected))) < 0.2 * expected.std()


def test_resnet8_keeps_its_top_class():
    pictures = np.load(needs.corpus("samples/cifar10/eval.npz"))["x"][:300, None]
    codes = (pictures ^ 0x80).view(np.int8)
    found, expected = both_outputs(
        "resnet8_cifar10_ref_int8", lambda g: dict.fromkeys(g.inputs, codes)
    )
    assert np.mean(found.argmax(-1) == expected.argmax(-1)) >= 0.97
