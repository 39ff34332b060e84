"""What each command prints for a person."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from requant import Comparison, Inspection, Verification
from requant.analysis.detection import Detections
from requant.analysis.diagnosis import worst_layers
from requant.analysis.figures import LayerFigures
from requant.analysis.inventory import Inventory, Port
from requant.analysis.support import Support
from requant.api.result import Summary
from requant.backends.c.compiler import Footprint
from requant.cli.terminal import table
from requant.ir import Array
from requant.quantizer.measurement import Measurement
from requant.support.errors import Refusal
from requant.support.wording import abbreviated, counted, decibels, percent, some

_WORST_LISTED = 5
_ALIKE_DB = 1.0
_LONGEST_NAME = 60


def summary(summary: Summary, output: Path) -> Iterator[str]:
    before = f", from {abbreviated(summary.source_bytes, 'B')}" if summary.source_bytes else ""
    yield f"Wrote {output} for {summary.target}: {abbreviated(summary.bytes, 'B')}{before}."
    errors = {each.signature: each for each in summary.errors}
    for graph in summary.graphs:
        yield from _interface(graph, len(summary.graphs) > 1)
        if graph.float_layers and graph.has_codes:
            yield f"Left in float: {some(graph.float_layers, most=20)}."
        if error := errors.get(graph.signature):
            yield from _errors(error)
    yield from _outside_xnnpack(summary.outside_xnnpack)
    if summary.footprint:
        yield from _footprint(summary.footprint)
    if arena := summary.arena:
        yield (
            f"An arena of {arena.bytes:,} bytes: {arena.measured:,} measured on TFLite Micro, "
            f"and {arena.margin:,} for CMSIS-NN."
        )
    yield from _notes(summary.notes)


def _errors(error: Measurement) -> Iterator[str]:
    kind = "held-out" if error.held_out else "calibration"
    samples = counted(error.samples, f"{kind} {'streamed step' if error.streamed else 'sample'}")
    yield f"SQNR against float, about the mean, on {samples} ({error.runtime}):"
    rows = [
        (each.title, "constant" if each.sqnr_db is None else f"{each.sqnr_db:.1f} dB")
        for each in error.outputs
    ]
    yield from table(rows, [1])
    for each in error.outputs:
        plain = error.plain_sqnrs_db.get(each.name)
        if plain is not None and each.sqnr_db is not None and abs(plain - each.sqnr_db) > _ALIKE_DB:
            yield f"Taken whole and with its mean, {each.name} has {plain:.1f} dB."
    if not error.held_out and not error.streamed:
        yield "They were too few to hold any out, so other samples will fare worse."


def _footprint(footprint: Footprint) -> Iterator[str]:
    flash, cycles = abbreviated(footprint.flash, "B"), abbreviated(footprint.cycles)
    yield f"An arena of {footprint.ram:,} bytes, about {flash} of flash, roughly {cycles} cycles:"
    rows = [
        (_shortened(each.layer), f"{each.ram:,}", f"{each.flash:,}", f"{each.cycles:,}")
        for each in footprint.layers
    ]
    yield from table([("layer", "RAM", "flash", "cycles"), *rows], [1, 2, 3])


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2 - 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}"


def _interface(graph: Inventory, is_one_of_several: bool) -> Iterator[str]:
    if is_one_of_several:
        yield f"Signature {graph.signature}:"
    sides = (("input", graph.inputs), ("output", graph.outputs), ("variable", graph.variables))
    yield from table([(side, *_port(port)) for side, ports in sides for port in ports])
    if graph.state:
        pairs = ", ".join(f"{output} to {port}" for port, output in graph.state.items())
        yield f"After each step, copy {pairs}."


def _port(port: Port) -> tuple[str, str, str]:
    lengths = ["?" if port.open_batch and i == 0 else str(n) for i, n in enumerate(port.shape)]
    grid = "" if port.scale is None else f"scale {port.scale:.9g}, zero point {port.zero_point}"
    return port.name, f"{port.dtype}[{', '.join(lengths)}]", grid


def results(arrays: Mapping[str, Array], output: Path, notes: Iterable[str]) -> Iterator[str]:
    yield f"Wrote {output}."
    yield from table([(name, f"{each.dtype}{list(each.shape)}") for name, each in arrays.items()])
    yield from _notes(notes)


def comparison(comparison: Comparison) -> Iterator[str]:
    yield f"{comparison.verdict.capitalize()}. {comparison.headline}"
    yield from ("", f"Outputs, on {counted(comparison.samples, 'sample')}:")
    rows = [(o.title, decibels(o.sqnr_db), f"{o.largest_error:.3g}") for o in comparison.outputs]
    yield from table([("name", "SQNR dB", "largest error"), *rows], [1, 2])
    if top1 := comparison.top1:
        which = f": {some(str(flip.sample) for flip in top1.flipped)}" if top1.flipped else ""
        yield f"Top-1: float {top1.float:.2%}, quantized {top1.quantized:.2%}."
        yield f"The class changed on {counted(len(top1.flipped), 'sample')}{which}."
    if found := comparison.detections:
        yield from _detections(found)
    if worst := worst_layers(comparison.layers)[:_WORST_LISTED]:
        layers = counted(len(comparison.layers), "layer")
        yield from ("", f"Worst of {layers}, on {counted(comparison.layer_samples, 'sample')}:")
        heading = (
            "name",
            "operator",
            "at output dB",
            "alone dB",
            "so far dB",
            "clipped",
            "codes used",
        )
        yield from table([heading, *(_layer(layer) for _, layer in worst)], range(2, 7))
    for finding in comparison.findings[:2]:
        yield from ("", f"{finding.layer}:", f"  {finding.cause}", f"  {finding.cure}")
        if finding.recipe:
            yield "  In a --recipe file, below the line `version = 1`:"
            yield from (f"    {line}" for line in finding.recipe.splitlines())
    yield from _notes(comparison.notes)


def _detections(found: Detections) -> Iterator[str]:
    yield from ("", f"Detections, by the {found.head} head:")
    rows = [(f"scoring {found.min_score} or more", f"{found.float:,}", f"{found.quantized:,}")]
    for title, each in (("mAP", found.map), ("mAP at IoU 0.5", found.map50)):
        if each:
            rows.append((title, f"{each.float:.2%}", f"{each.quantized:.2%}"))
    yield from table([("figure", "float", "quantized"), *rows], [1, 2])


def _layer(layer: LayerFigures) -> tuple[str, ...]:
    short = _shortened(layer.name)
    figures = map(decibels, (layer.output_sqnr_db, layer.own_sqnr_db, layer.sqnr_db))
    return short, layer.operator, *figures, percent(layer.clipped), percent(layer.codes_used)


def verification(verification: Verification) -> Iterator[str]:
    for check in verification.checks:
        figures = f"{check.differing:,} of {counted(check.compared, 'value')} differ"
        figures += f", by up to {check.largest_difference:g}" if check.differing else ""
        findings = filter(None, [figures if check.compared else "", check.detail])
        first, *rest = "; ".join(findings).split("\n")
        yield f"{check.status:<8}{check.runtime}: {first}"
        yield from (f"        {line}" for line in rest)


def verification_failure(verification: Verification, model: Path) -> str:
    failed = [check for check in verification.checks if check.status == "failed"]
    if unrun := [check.runtime for check in failed if not check.compared]:
        slow = " For a runtime that is only slow, raise --timeout."
        advice = slow if any("no answer" in check.detail for check in failed) else ""
        return f"{model}: it could not be verified on {' or '.join(unrun)}.{advice}"
    if failed:
        return f"{model}: a runtime disagrees with requant. Trust the runtime, and report this."
    return f"{model}: every check was skipped, so nothing was verified."


def inspection(inspection: Inspection) -> Iterator[str]:
    size = f": {abbreviated(inspection.bytes, 'B')}" if inspection.bytes else ""
    yield f"{inspection.source}{size}"
    for graph in inspection.graphs:
        yield from _interface(graph, len(inspection.graphs) > 1)
        total = counted(sum(graph.operators.values()), "operator")
        constants = abbreviated(graph.weight_bytes, "B")
        yield f"{total}, {constants} of constants, {abbreviated(graph.macs)} MACs:"
        yield from table([(str(count), name) for name, count in graph.operators.items()], [0])
    if inspection.attachments:
        yield f"Attached: {', '.join(inspection.attachments)}."
    yield "Targets:"
    for fit in inspection.targets:
        yield from _fit(fit, None if len(inspection.targets) == 1 else 3)
    yield from _notes(inspection.notes)


def _fit(fit: Support, most: int | None) -> Iterator[str]:
    first, *rest = fit.verdict.splitlines()
    yield f"  {fit.target:<14}{first}"
    yield from (f"    {line}" for line in (*rest, *fit.refusals[:most]))
    if most and len(fit.refusals) > most:
        yield f"    and {len(fit.refusals) - most} more, which --target {fit.target} lists"
    if fit.footprint:
        yield from _footprint(fit.footprint)
    yield from (f"    {line}" for line in _outside_xnnpack(fit.outside_xnnpack, most))


def _outside_xnnpack(layers: Sequence[Refusal], most: int | None = 3) -> Iterator[str]:
    if layers:
        yield "Outside XNNPACK, on slower kernels:"
    for reason in dict.fromkeys(each.reason for each in layers):
        alike = [each for each in layers if each.reason == reason]
        names = [f"{each.layer} ({each.operator})" for each in alike]
        yield f"  {some(names, most=most or len(names))}: {reason}."


def _notes(notes: Iterable[str]) -> Iterator[str]:
    for note in notes:
        yield from note.splitlines()
