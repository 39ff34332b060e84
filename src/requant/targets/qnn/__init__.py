"""Qualcomm's QNN, which today's Hexagon chips run through ONNX Runtime."""

from requant.ir import Model
from requant.targets.base import Target, WriteOptions, first_graph
from requant.targets.qnn.description import DESCRIPTION
from requant.targets.qnn.support import refusals
from requant.targets.qnn.verify import verify_onnx
from requant.targets.qnn.writer import fit, write_onnx


def _write(model: Model, options: WriteOptions) -> bytes:
    return write_onnx(first_graph(model, DESCRIPTION.name), options)


QNN = Target(
    DESCRIPTION.name,
    DESCRIPTION,
    DESCRIPTION.like,
    refusals=refusals,
    write=_write,
    verify=verify_onnx,
    is_exact=False,
    ports=fit,
)
