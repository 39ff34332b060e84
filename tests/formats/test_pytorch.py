"""PyTorch is no dependency, so what needs it is skipped where it is absent, in CI too."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import requant
from requant import ops
from requant.support import extras

X = np.random.default_rng(0).normal(size=(1, 3, 8)).astype(np.float32)


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    torch.manual_seed(0)
    n = torch.nn
    layers = (
        n.Conv1d(3, 4, 3),
        n.BatchNorm1d(4),
        n.ReLU(),
        n.Dropout(),
        n.Flatten(),
        n.Linear(24, 2),
    )
    return n.Sequential(*layers)


def check(torch, module, model):
    (y,) = ops.evaluate(model.graph(), dict.fromkeys(model.graph().inputs, X)).values()
    assert_allclose(y, module.eval()(torch.as_tensor(X)).detach(), atol=1e-5)


def test_a_module_is_read_for_inference_and_left_as_it_was(torch, module):
    model = requant.load(module, example_inputs=X)
    assert all(each.training for each in module.modules())
    check(torch, module, model)
    with pytest.raises(requant.UsageError, match="needs example_inputs"):
        requant.load(module)
    with pytest.raises(requant.UsageError, match=r"requant\.load first"):
        requant.quantize(module, X)
    with pytest.raises(requant.ModelError, match="Sequential: PyTorch cannot export it"):
        requant.load(module, example_inputs=X[..., :4])


def test_a_saved_program_with_an_open_batch(torch, module, tmp_path):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module.eval(), (torch.zeros(2, 3, 8),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    model = requant.load(tmp_path / "m.pt2")
    assert model.graph().open_batch
    check(torch, module, model)


def test_example_inputs_are_not_unpickled_freely(torch, module, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    program = torch.export.export(module.eval(), (torch.as_tensor(X),))
    program._example_inputs = (MakesAFolder(),), {}
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(requant.ModelError, match="Weights only load failed"):
        requant.load(tmp_path / "m.pt2")
    assert not (tmp_path / "ran").exists()


def archive(folder, members):
    with zipfile.ZipFile(folder / "m.pt2", "w") as file:
        for name, contents in {"models/model.json": {}, **members}.items():
            file.writestr(f"m/{name}", json.dumps(contents))
    return folder / "m.pt2"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("data/weights/model_weights_config.json", {"w": {"use_pickle": True}}, "a pickle"),
        ("data/constants/opaque_obj_0", "", "opaque_obj_0 is a pickle"),
        ("data/aotinductor/model/model.so", "", "compiled code"),
        ("models/model.json", {"expr_str": "print(1)"}, "is code"),
        ("models/model.json", {"expr_str": "Add('print(1)')"}, "is code"),
        ("models/model.json", {"expr_str": "Symbol('s0').name"}, "is code"),
    ],
)
def test_code_is_refused_before_pytorch_sees_it(tmp_path, name, contents, message):
    with pytest.raises(requant.ModelError, match=message):
        requant.load(archive(tmp_path, {name: contents}))


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "is_installed", lambda package: package != "onnxscript")
    shape = {"expr_str": "Mul(Integer(-2), Symbol('s77', positive=True))"}
    with pytest.raises(requant.MissingExtraError, match=r"pip install onnxscript$"):
        requant.load(archive(tmp_path, {"models/model.json": shape}))
