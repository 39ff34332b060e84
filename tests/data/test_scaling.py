import flatbuffers
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import requant
from requant import ops
from requant.formats.tflite import write_tflite
from requant.formats.tflite.normalization import stated_normalization
from requant.ir import Builder, DType, Model, TensorType

DIM = np.random.default_rng(0).integers(121, size=(8, 4, 4, 1), dtype=np.uint8)


def metadata(mean, std):
    b = flatbuffers.Builder()

    def table(offsets, kind=0):
        b.StartObject(5)
        b.PrependUint8Slot(0, kind, 0)
        for field, offset in offsets.items():
            b.PrependUOffsetTRelativeSlot(field, offset, 0)
        return b.EndObject()

    mean, std = (b.CreateNumpyVector(np.float32([each])) for each in (mean, std))
    inner = table({1: table({0: mean, 1: std})}, kind=1)
    for field in (4, 2, 3):  # process_units, input_tensor_metadata, subgraph_metadata
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(inner)
        inner = table({field: b.EndVector()})
    b.Finish(inner, b"M001")
    return bytes(b.Output())


def model(**keywords):
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (1, *DIM.shape[1:])))
    return Model((b.finish([b.add(ops.Abs(), x, name="y")]),), **keywords)


def test_every_command_scales_pictures_as_the_metadata_says(tmp_path):
    path, picture = tmp_path / "m.tflite", tmp_path / "a.png"
    path.write_bytes(write_tflite(model(metadata={"TFLITE_METADATA": metadata(8, 4)})))
    Image.fromarray(DIM[0, ..., 0]).save(picture)
    wanted = abs(DIM[:1] / 4 - 2)
    assert_array_equal(requant.run(path, picture)["y"], wanted)
    assert_array_equal(requant.Executor(path).run(picture)["y"], wanted)
    result = requant.quantize(path, picture, effort="minmax")
    assert abs(requant.run(result, picture, dequantize=True)["y"] - wanted).max() < 0.2
    assert requant.compare(path, result, picture).outputs[0].sqnr_db > 30


def test_damaged_metadata_states_nothing_or_finite_numbers():
    whole = metadata(8, 4)
    for place in range(len(whole)):
        for data in (whole[:place], whole[:place] + b"\xff" + whole[place + 1 :]):
            stated = stated_normalization({"TFLITE_METADATA": data})
            assert stated is None or np.isfinite(np.concatenate(stated)).all()


def test_values_that_may_be_codes_or_real_are_not_guessed_at():
    result = requant.quantize(model(), DIM, input_type="uint8", effort="minmax")
    with pytest.raises(requant.SamplesError, match="--std 1 if they are real"):
        requant.run(result, DIM)
    assert abs(requant.run(result, DIM, std=1, dequantize=True)["y"] - DIM).max() < 1
    scale = result.summary.graphs[0].inputs[0].scale
    for codes, options in ((DIM, {"codes": True}), (DIM * 2, {})):
        found = requant.run(result, codes, dequantize=True, **options)["y"]
        assert abs(found - scale * codes).max() < 1
