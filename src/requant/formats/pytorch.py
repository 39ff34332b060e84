"""PyTorch models, as the ONNX that the user's own PyTorch exports."""

import ast
import io
import json
import os
import re
import zipfile
from pathlib import Path

from requant.formats.archives import unzip
from requant.formats.importer import MalformedError, reading, require
from requant.support import extras
from requant.support.errors import ModelError, UsageError
from requant.support.files import read_file
from requant.support.processes import RuntimeFailedError, call_once_in_child

_PLAIN_MEMBERS = re.compile(
    r"[^/]+/(archive_format|archive_version|byteorder|\.data/\w+|models/model\.json"
    r"|data/sample_inputs/model\.pt"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|model_\w+_config\.json))"
)
_IGNORED_MEMBERS = re.compile(r"[^/]+/extra/.*|.*/")
_FORMULA_PARTS = (ast.Call, ast.Constant, ast.Load, ast.Name, ast.UnaryOp, ast.USub, ast.keyword)


def is_pytorch_model(model: object) -> bool:
    """Without importing PyTorch."""
    return any(each.__module__.startswith("torch.") for each in type(model).__mro__)


def export_module(model: object, example_inputs: object) -> bytes:
    """A module, in its mode for inference, or a program that `torch.export` made of one."""
    _require_exporter("Reading a PyTorch module")
    import torch

    modes = {}
    if isinstance(model, torch.nn.Module):
        if example_inputs is None:
            raise UsageError("A PyTorch module needs example_inputs: a tensor for each input.")
        modes = {each: each.training for each in model.modules()}
    given = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    try:
        for each in modes:
            each.training = False
        return _to_onnx(model, tuple(torch.as_tensor(x) for x in given if x is not None))
    except torch.onnx.OnnxExporterError as error:
        raise _not_exported(type(model).__name__, _root_cause(error)) from error
    finally:
        for each, training in modes.items():
            each.training = training


def export_archive(path: Path) -> bytes:
    """A `.pt2` file."""
    with reading(str(path)):
        archive = _without_code(read_file(path))
    _require_exporter(f"Reading {path}")
    try:
        return call_once_in_child(_archive_to_onnx, archive)
    except RuntimeFailedError as failure:
        raise _not_exported(str(path), str(failure)) from None


def _require_exporter(purpose: str) -> None:
    extras.require_framework("torch", "onnxscript", purpose=purpose)
    extras.require("onnx", extra="onnx", purpose=purpose)


def _not_exported(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name}: PyTorch cannot export it as ONNX. {cause}\n"
        "Check that it runs on its example inputs, in this version of PyTorch."
    )


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]


def _to_onnx(model: object, inputs: tuple[object, ...]) -> bytes:
    import torch

    program = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
    return bytes(program.model_proto.SerializeToString())


def _archive_to_onnx(archive: bytes) -> bytes:
    # torch.export.load has no safe mode of its own, but this overrides each torch.load in it.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    import torch

    try:
        return _to_onnx(torch.export.load(io.BytesIO(archive)), ())
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(_root_cause(error)) from None


def _without_code(data: bytes) -> bytes:
    """A new archive of what was checked, so that PyTorch's reader of zips cannot see more."""
    members = unzip(data, "PyTorch archive", lambda name: not _IGNORED_MEMBERS.fullmatch(name))
    if not any(name.endswith("/models/model.json") for name in members):
        raise ModelError(
            "it holds no exported program. Use torch.export.save, in a recent PyTorch."
        )
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as archive:
        for name, contents in members.items():
            if not _PLAIN_MEMBERS.fullmatch(name):
                raise _holds_code(f"its member {name} is")
            archive.writestr(name, _checked_json(contents) if name.endswith(".json") else contents)
    return copy.getvalue()


def _checked_json(text: bytes) -> str:
    try:
        return json.dumps(json.loads(text, object_hook=_checked_entry))
    except (ValueError, RecursionError):
        raise MalformedError("its description of the program is damaged") from None


def _checked_entry(entry: dict[str, object]) -> dict[str, object]:
    if entry.get("use_pickle"):
        raise _holds_code(f"its {entry.get('path_name')} is")
    if "expr_str" in entry:
        require(_is_formula(str(entry["expr_str"])), "one of its shapes is code, not a formula")
    # Guards are Python that checks the inputs' shapes, which the export has no use for.
    return entry | {"guards_code": []} if "guards_code" in entry else entry


def _is_formula(text: str) -> bool:
    """SymPy evaluates it as Python. PyTorch writes only the likes of Mul(2, Symbol('s0'))."""

    def is_harmless(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name):
                return name[0].isupper() or name in ("true", "false", "oo", "int_oo")
            case ast.Constant(value=str(word)):
                return bool(re.fullmatch(r"[a-z]+\d+|[-+.e\d]+", word))
        return isinstance(node, _FORMULA_PARTS)

    try:
        return all(map(is_harmless, ast.walk(ast.parse(text, mode="eval").body)))
    except SyntaxError:
        return False


def _holds_code(subject: str) -> ModelError:
    return ModelError(
        f"{subject} a pickle or compiled code, which requant never loads. "
        "If you trust the file, load it with torch.export.load, and pass that to requant.load."
    )
