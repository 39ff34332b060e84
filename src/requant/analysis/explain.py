"""Why a tensor has its type, scale and zero point: the solver's facts, in plain words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from requant.ir import Graph
from requant.quantizer.pipeline import Quantized
from requant.solver import (
    Allow,
    Anchor,
    Cap,
    Cluster,
    Constraint,
    Couple,
    Fixed,
    Link,
    Range,
    ScaleProduct,
    Solution,
)
from requant.support.errors import UsageError, suggest
from requant.support.wording import some

_MOST_LISTED = 6


@dataclass(frozen=True)
class Explanation:
    tensor: str
    type: str
    """Its element type, scale and zero point."""
    reasons: tuple[str, ...]
    graphviz: str
    """The constraint graph around it."""

    def __str__(self) -> str:
        return "\n".join([f"{self.tensor}: {self.type}", *(f"  {each}" for each in self.reasons)])


def explain_tensor(quantized: Quantized, name: str) -> Explanation:
    """Explain a tensor, given by its own name, its port's or its layer's."""
    known: list[str] = []
    for graph, solution in zip(quantized.source.graphs, quantized.solutions, strict=True):
        names = _tensors_by_name(graph, solution)
        if name in names:
            return _explain(graph, solution, names[name])
        known += names
    raise UsageError(
        f"{quantized.source.source} has no tensor {name!r}, or it was merged into its neighbours. "
        + suggest(name, known)
    )


def _tensors_by_name(graph: Graph, solution: Solution) -> dict[str, str]:
    layers = {node.layer: node.outputs[0].name for node in graph.nodes if node.outputs}
    ports = {port: value.name for port, value in [*graph.inputs.items(), *graph.outputs.items()]}
    tensors = [*graph.by_name, *(anchor.tensor for anchor in solution.by_anchor)]
    return layers | ports | {name: name for name in tensors}


def _explain(graph: Graph, solution: Solution, tensor: str) -> Explanation:
    anchors = sorted(anchor for anchor in solution.by_anchor if anchor.tensor == tensor)
    if not anchors:
        reason = "It holds indices, truth values or codes already, so it is left as it is."
        if graph.by_name[tensor].dtype.is_float:
            reason = "Refinement merged it into the layer that reads it."
        return Explanation(
            tensor, str(graph.by_name[tensor].type), (reason,), _graphviz([], tensor)
        )
    first = solution[anchors[0]]
    reasons = list(_reasons(solution, anchors[0]))
    conversions = {link.anchor: why for link, why in solution.conversions.items()}
    for anchor in anchors[1:]:
        if (cluster := solution[anchor]) is not first:
            why = conversions.get(anchor, "each reader of a constant gets a copy that suits it")
            reasons.append(f"{anchor.reader} reads it as {_type(cluster)}: {why}.")
    clusters = dict.fromkeys(solution[anchor] for anchor in anchors)
    return Explanation(tensor, _type(first), tuple(reasons), _graphviz(clusters, tensor))


def _type(cluster: Cluster) -> str:
    return ", ".join(str(each) for each in (cluster.candidate.dtype, cluster.quantization) if each)


def _reasons(solution: Solution, anchor: Anchor) -> Iterator[str]:
    cluster = solution[anchor]
    allowances = [each for each in cluster.constraints if isinstance(each, Allow)]
    strictest = min(allowances, key=lambda each: (len(each.candidates), each.anchor != anchor))
    yield f"It is {cluster.candidate}: {strictest.why}."
    if cluster.quantization is None:
        return
    yield from _sharing(cluster, anchor)
    yield from _deciding(solution, cluster)
    for each in cluster.raised_by:
        yield f"Its scale was raised, to have {each.claim}: {each.why}."


def _sharing(cluster: Cluster, anchor: Anchor) -> Iterator[str]:
    coupled: dict[str, list[str]] = {}
    for each in cluster.constraints:
        if isinstance(each, Couple):
            coupled.setdefault(each.why, []).extend(end.tensor for end in each.anchors)
    for why, tensors in list(coupled.items())[:_MOST_LISTED]:
        others = [name for name in dict.fromkeys(tensors) if name != anchor.tensor]
        yield f"It shares its scale with {some(others)}: {why}."
    if len(coupled) > _MOST_LISTED:
        yield f"{len(coupled) - _MOST_LISTED} more layers pass that scale on."


def _deciding(solution: Solution, cluster: Cluster) -> Iterator[str]:
    """The facts that set the scale, what capped them, and what they overrode."""
    fixed = [fact for fact in cluster.deciders if isinstance(fact, Fixed)][:1]
    ranges = [fact for fact in cluster.deciders if isinstance(fact, Range)]
    widest = sorted(ranges, key=lambda fact: -solution.needs[fact.anchor].width)[:1]
    for fact in fixed:
        yield f"{fact.anchor.tensor} is fixed at {fact.claim}: {fact.why}."
    for each in widest:
        lead = "The widest range is that of" if len(ranges) > 1 else "The range is that of"
        yield f"{lead} {each.anchor.tensor}, {each.ends}: {each.why}."
    for other in cluster.constraints:
        if isinstance(other, ScaleProduct):
            yield f"Its scale is {other.claim}: {other.why}."
        elif isinstance(other, Link) and other in solution.conversions and not fixed:
            yield f"It must hold {other.claim}, {solution.needs[other.source]}."
        elif isinstance(other, Cap) and any(_narrows(other, fact) for fact in ranges):
            yield f"{other.anchor.tensor} is kept {other.claim}: {other.why}."
    sources = {fact.anchor for fact in (*fixed, *widest)}
    for other in cluster.constraints:
        is_fact = isinstance(other, Range | Fixed) and other not in cluster.deciders
        if is_fact and other.anchor in sources and _is_known(other):
            yield f"That overrides {other}."


def _narrows(cap: Cap, fact: Range) -> bool:
    return cap.anchor == fact.anchor and (cap.low > fact.ends.low or cap.high < fact.ends.high)


def _is_known(fact: Constraint) -> bool:
    return not isinstance(fact, Range) or fact.ends.is_finite


def _graphviz(clusters: Iterable[Cluster], tensor: str) -> str:
    """Anchors are boxes, grouped by cluster; facts are notes; relations are edges."""
    lines = ["rankdir=LR", "node [shape=box]"]
    edges: list[str] = []
    for number, cluster in enumerate(clusters):
        lines.append(f"subgraph cluster_{number} {{ label={_quote(_type(cluster))}")
        for anchor in cluster.anchors:
            style = "bold" if anchor.tensor == tensor else "solid"
            lines.append(f"  {_node(anchor)} [style={style}]")
        lines.append("}")
        for index, each in enumerate(cluster.constraints):
            edges += _edges(each, f"fact_{number}_{index}", cluster)
    return "\n".join(["digraph constraints {", *(f"  {each}" for each in lines + edges), "}", ""])


def _edges(constraint: Constraint, note: str, cluster: Cluster) -> Iterator[str]:
    anchor, *sources = map(_node, constraint.anchors)
    style = "bold" if constraint in (*cluster.deciders, *cluster.raised_by) else "solid"
    if not sources:
        label = _quote(f"{constraint.claim}\n{constraint.why}")
        yield f"{note} [shape=note, style={style}, label={label}]"
        yield f"{note} -> {anchor}"
    direction = "both" if isinstance(constraint, Couple) else "forward"
    for source in sources:
        label = _quote(constraint.why)
        yield f"{source} -> {anchor} [dir={direction}, style={style}, label={label}]"


def _node(anchor: Anchor) -> str:
    return _quote(f"{anchor}, operand {anchor.operand}" if anchor.operand else str(anchor))


def _quote(text: str) -> str:
    """Names come from the model, and must stay text."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + "".join(each if each.isprintable() else "?" for each in escaped) + '"'
