"""What each target makes of each operator, found by quantizing and writing the shared cases.

`python -m tests.helpers.operator_table` writes it to docs/operators.md.
"""

from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from requant import ops
from requant.ir import DType
from requant.quantizer.rules import LayerTypes
from requant.support.diagnostics import collect_remarks
from requant.support.errors import UnsupportedError
from requant.targets.base import WriteOptions
from requant.targets.catalog import TARGET_NAMES, find_target, suffix_for
from tests.helpers.cases import CASES, CONVERSIONS, float_graph, float_samples
from tests.helpers.quantizing import quantize

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
LISTED = [case for case in CASES if case not in CONVERSIONS]
WIDTHS = {DType.INT8: "int8", DType.INT16: "16x8"}

INTRODUCTION = """\
# Operators

What `requant quantize` makes of each operator, for each target. The tables come from quantizing
and writing small examples of each. `python -m tests.helpers.operator_table` does that, and a test
holds this page current. The Cortex-M targets take what `c` takes.

| Entry | Meaning |
|---|---|
| yes | The target has an integer kernel for it. |
| composed | requant builds it from other operators, which have one. |
| other width | It runs in the other of int8 and int16, between two requantizes. |
| float | It stays in float, between a dequantize and a quantize, and the summary lists it. |
| no | requant refuses the model, and names the layer. |

An operator with two entries depends on its attributes, such as a resize's coordinates. A number
leads to the reason, below the table. For the limits on ranks and sizes that your own model meets,
and for the layers that an Ethos-U leaves to its CPU, run `requant inspect`.

Some operators go by another's name here. Clamp is every ReLU, Compare every comparison, and Slice
the strided one too. Squeeze and expand-dims are Reshape; pack and unpack add a Concat or a Split.
Quantize and Dequantize are placed by requant itself, and a FakeQuant becomes its tensor's scale.
Casts and custom operators pass through unchanged where the target can run them, and are refused
elsewhere. [Loops and recurrent layers](loops.md) have a page of their own.
"""


class Verdict(NamedTuple):
    entry: str
    reasons: tuple[str, ...] = ()


@cache
def verdict_on(case, target_name, activations):
    """What comes of quantizing and writing a case."""
    target = find_target(target_name)
    graph, batch = float_graph(case), float_samples(case)
    try:
        outcome = quantize(graph, batch, target.description, activations=activations)
        with collect_remarks():
            target.write(
                outcome.quantized.model, WriteOptions(suffix=suffix_for(None, target_name))
            )
    except UnsupportedError as error:
        return Verdict("no", tuple(refusal.reason for refusal in error.refusals))
    nodes = outcome.quantized.problems[0].graph.nodes
    declined = (target.description.declines(node, LayerTypes(activations)) for node in nodes)
    reasons = tuple(filter(None, declined))
    layers = [node for node in outcome.graph.nodes if not isinstance(node.op, ops.Conversion)]
    if any(value.dtype.is_float for node in layers for value in node.inputs):
        return Verdict("float", reasons)
    if reasons:
        return Verdict("other width", reasons)
    return Verdict("yes" if case.op.name in outcome.operators else "composed")


def targets_offering(activations):
    listed = (name for name in TARGET_NAMES if not name.startswith("cortex-"))  # they are as c is
    return [name for name in listed if activations in find_target(name).description.storage]


def _cell(verdicts, notes):
    """`notes` numbers the reasons, and gains those that are new."""
    entries = sorted({verdict.entry for verdict in verdicts}, reverse=True)
    reasons = [reason for verdict in verdicts for reason in verdict.reasons]
    numbers = sorted({notes.setdefault(reason, len(notes) + 1) for reason in reasons})
    return ", ".join(entries) + (f" ({', '.join(map(str, numbers))})" if numbers else "")


def _section(activations):
    targets, notes = targets_offering(activations), {}
    rows = [["Operator", *targets], ["---"] * (1 + len(targets))]
    for name, group in groupby(sorted(LISTED, key=_operator), _operator):
        cases = list(group)
        verdicts = ([verdict_on(case, each, activations) for case in cases] for each in targets)
        rows.append([name, *(_cell(each, notes) for each in verdicts)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    reasons = "".join(f"{number}. {reason}\n" for reason, number in notes.items())
    return f"## {WIDTHS[activations]}\n\n{table}\n{reasons}"


def _operator(case):
    return case.op.name


def render():
    return "\n".join([INTRODUCTION, *map(_section, WIDTHS)])


if __name__ == "__main__":
    PAGE.write_text(render())
