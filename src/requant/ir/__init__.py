"""The intermediate representation: immutable graphs of typed values, and how to rewrite them."""

from requant.ir.builder import Builder
from requant.ir.graph import Graph, Model, Node, Signature, State, Value, is_a
from requant.ir.op import Op, Registry, ShapeError, expect
from requant.ir.printer import format_graph
from requant.ir.rewrite import Rewriter, Rule, apply_rules, keep_output_names, rebuild, rewrite
from requant.ir.types import TensorType
from requant.ir.verifier import verify
from requant.numerics.dtypes import Array, DType, Shape
from requant.numerics.quantization import Quantization

Batch = dict[str, Array]
"""Samples for, or results of, a graph: by port name, an array of [samples, *the port's shape]."""

__all__ = [
    "Array",
    "Batch",
    "Builder",
    "DType",
    "Graph",
    "Model",
    "Node",
    "Op",
    "Quantization",
    "Registry",
    "Rewriter",
    "Rule",
    "Shape",
    "ShapeError",
    "Signature",
    "State",
    "TensorType",
    "Value",
    "apply_rules",
    "expect",
    "format_graph",
    "is_a",
    "keep_output_names",
    "rebuild",
    "rewrite",
    "verify",
]
