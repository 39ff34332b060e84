import flatbuffers
import numpy as np
import pytest

from requant import ops
from requant.formats.tflite import write_tflite
from requant.formats.tflite.schema import tfl
from requant.ir import Builder, DType, Model, TensorType
from requant.support.errors import ModelError


def sums(*lengths):
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (1,)))
    terms = [b.constant(np.full(n, 0.5 + n, np.float32)) for n in lengths]
    return Model((b.finish([b.add(ops.Add(), x, term) for term in terms]),))


def test_weights_start_at_multiples_of_16_bytes():
    lengths = (3, 5, 6, 7)
    data = write_tflite(sums(*lengths))
    assert [data.index(np.full(n, 0.5 + n, np.float32).tobytes()) % 16 for n in lengths] == [0] * 4
    assert tfl.Model.ModelBufferHasIdentifier(data, 0)


def test_a_file_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(flatbuffers.Builder, "MAX_BUFFER_SIZE", 2048)
    with pytest.raises(ModelError, match="over TFLite's limit"):
        write_tflite(sums(1000))
