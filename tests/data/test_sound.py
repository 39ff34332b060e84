import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.data import SampleOptions, open_samples
from requant.ir import DType, TensorType
from requant.support.errors import SamplesError
from tests.helpers.needs import imported

soundfile = imported("soundfile")

PCM = np.random.default_rng(0).integers(-(2**15), 2**15, 300, np.int16)
SOUND = PCM / 2**15


def opened(path, shape=(1, 100), dtype=DType.FLOAT32, **options):
    return open_samples(path, {"x": TensorType(dtype, shape)}, SampleOptions(**options))


def test_recordings_are_cut_or_padded_and_folders_are_classes(tmp_path):
    for name, frames in (("no/a.wav", 30), ("yes/a.FLAC", 260), ("yes/b.wav", 120)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, PCM[:frames], 8000)
    samples = opened(tmp_path)
    spans = [(0, 30), (0, 100), (100, 200), (200, 260), (0, 100)]
    wanted = [np.pad(SOUND[start:stop], (0, 100 - stop + start)) for start, stop in spans]
    assert_array_equal(samples.read()["x"][:, 0], wanted)
    assert_array_equal(samples.labels, [0, 1, 1, 1, 1])
    assert_array_equal(samples.files, [0, 1, 1, 1, 2])


def test_channels_hops_and_integer_inputs(tmp_path):
    path, stereo = tmp_path / "a.wav", SOUND.reshape(150, 2)
    soundfile.write(path, PCM.reshape(150, 2), 8000)
    assert_array_equal(opened(path, (1, 2, 150)).read()["x"][0, 0], stereo.T)
    assert_array_equal(opened(path, (1, 150, 2), DType.INT16).read()["x"].ravel(), PCM)
    assert_array_equal(opened(path, hop=25).read()["x"][-1, 0], stereo[50:].mean(axis=1))


def test_mixed_rates_and_inputs_of_features_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", PCM, 16000)
    soundfile.write(tmp_path / "b.wav", PCM, 44100)
    with pytest.raises(SamplesError, match=r"b\.wav: its sample rate is 44100 Hz.*a\.wav is 16000"):
        opened(tmp_path)
    with pytest.raises(SamplesError, match="is no waveform"):
        opened(tmp_path, (1, 49, 10, 1))


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    path, rng, refusals = tmp_path / name, np.random.default_rng(0), []
    soundfile.write(path, PCM, 8000)
    whole = path.read_bytes()
    for trial in range(200):
        data = bytearray(whole[: rng.integers(len(whole))] if trial % 4 == 0 else whole)
        for place in rng.integers(len(data[:64]), size=2) if data else ():
            data[place] = rng.integers(256)
        path.write_bytes(data)
        try:
            opened(path).glimpse()
        except SamplesError as error:
            refusals.append(str(error))
    assert refusals
    assert all(name in each for each in refusals)
