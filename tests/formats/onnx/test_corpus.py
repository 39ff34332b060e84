import numpy as np
import pytest

import requant
from requant.runtime.litert import LiteRTRuntime
from tests.helpers.needs import corpus
from tests.helpers.onnx_models import kinds, run_onnxruntime
from tests.helpers.quantizing import sqnr_db

# How far from zero the inputs lie, and how many transposes the model itself has.
MODELS = {
    "basic_pitch": (0.5, 0),
    "efficientnet_lite0": (1, 0),
    "magika": (255, 0),
    "portrait_sinet": (0.005, 11),
    "ppocr_cls_mobilenetv3": (1, 0),
    "yolox_nano_224": (2, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_converts_to_float_tflite(name, tmp_path):
    source, (reach, transposes) = corpus(f"models/{name}.onnx"), MODELS[name]
    shapes = {"x": (1, 3, 48, 192)} if name.startswith("ppocr") else {}
    requant.convert(source, tmp_path / "model.tflite", input_shape=shapes)
    graph = requant.load(tmp_path / "model.tflite").graph()
    assert kinds(graph).count("Transpose") == transposes

    def channels_first(array):
        return np.moveaxis(array, 3, 1) if array.ndim == 4 else array

    ((port, value),) = graph.inputs.items()
    x = np.random.default_rng(0).uniform(0, reach, value.shape).astype(value.dtype.numpy)
    found = LiteRTRuntime(graph, threads=1).run({port: x[None]}).values()
    for ours, theirs in zip(found, run_onnxruntime(source, {port: channels_first(x)}), strict=True):
        assert sqnr_db(theirs, channels_first(ours[0])) > 60
