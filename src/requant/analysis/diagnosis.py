"""From a layer's figures to the likely cause of its error, and a cure."""

import glob
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from requant.analysis.figures import LayerFigures
from requant.support.wording import counted, decibels, some

SOUND_DB = 30.0
"""A layer that keeps this much by itself is not worth a finding."""
_GRAVE_DB = 20.0
_JUMP_DB = 5.0
_STEADY = 0.2
_SHOWN = 5
_WIDEN = 'activations = "int16"'
_IN_FLOAT = 'activations = "float32"'
_EVENS = "evens channels out"
_WIDENING = "Widen it and its readers with a recipe, or let --min-sqnr choose the layers."


@dataclass(frozen=True)
class Finding:
    layer: str
    cause: str
    cure: str
    recipe: str | None = None
    """Lines for a recipe that carry the cure out."""


class Diagnosis(NamedTuple):
    cause: str
    cure: str
    setting: str | None = None
    """A line for the layer's table in a recipe."""
    refinement: str | None = None
    """What the default effort does about it."""


def _drowned_part(layer: LayerFigures) -> Diagnosis | None:
    if not (layer.joins and layer.range and _reach(layer.range) > 8 * _reach(layer.observed)):
        return None
    cause = (
        f"Its values ({_span(layer.observed)}) share the range of the concatenation {layer.joins} "
        f"({_span(layer.range)}), which leaves them {_codes(layer)}."
    )
    cure = (
        "Pass --split-outputs if that concatenation is an output, or else --min-sqnr to widen it."
    )
    return Diagnosis(cause, cure)


def _clipping(layer: LayerFigures) -> Diagnosis | None:
    if layer.clipped < 0.01 or not layer.range:
        return None
    cause = (
        f"{layer.clipped:.1%} of its values are clipped: they run {_span(layer.observed)}, "
        f"and its codes cover {_span(layer.range)}."
    )
    cure = "Calibrate on samples like these, or set the range in a recipe."
    return Diagnosis(cause, cure, "range = [{:.6g}, {:.6g}]".format(*layer.observed))


def _coarse_weights(layer: LayerFigures) -> Diagnosis | None:
    own, rounding = layer.own_sqnr_db, layer.rounding_sqnr_db
    if not (layer.weight_scales and own is not None and rounding and own < rounding - 3):
        return None
    alive = sorted(reach for reach in layer.weight_ranges if reach > 0)
    if layer.weight_dtype == "int4":
        cause = "Its 4-bit weights cause most of its error."
        return Diagnosis(cause, "Keep them in int8.", 'weights = "int8"')
    if layer.weight_scales == 1 < len(layer.weight_ranges) and alive:
        ratio = alive[-1] / alive[len(alive) // 2]
        cause = f"Its weights share one scale; the widest channel is {ratio:.0f} times the median."
        return Diagnosis(cause, "Use per-channel weights (no --per-tensor).", None, _EVENS)
    if layer.is_refitted:
        cause = (
            "Most of that is in its weights, which were refitted. "
            f"Fitting moves them far to make up for a noisy input, here {some(layer.reads)}."
        )
        return Diagnosis(cause, "Widen the layers before it: --min-sqnr finds which.")
    cause = "Rounding its weights causes most of its error."
    return Diagnosis(
        cause, "Leave it in float, where the target allows that.", _IN_FLOAT, "refits weights"
    )


def _wasted_range(layer: LayerFigures) -> Diagnosis | None:
    if not (layer.range and _reach(layer.range) > 4 * _reach(layer.observed)):
        return None
    cause = (
        f"Its codes cover {_span(layer.range)}, but its values only {_span(layer.observed)}, "
        f"which leaves them {_codes(layer)}."
    )
    if layer.keeps_scale:
        cause = f"It must keep the scale of its input. {cause}"
        return Diagnosis(cause, _WIDENING, _wider(layer), "narrows ranges")
    return Diagnosis(cause, "Calibrate on samples like these, or widen the layer.", _wider(layer))


def _uneven_channels(layer: LayerFigures) -> Diagnosis | None:
    if layer.channel_spread < 3 or layer.is_output:
        return None
    cause = (
        f"Its channels share one scale, and the widest reaches {layer.channel_spread:.0f} times as "
        "far as the median, so most use few codes."
    )
    return Diagnosis(cause, _WIDENING, _wider(layer), _EVENS)


def _coarse_steps(layer: LayerFigures) -> Diagnosis:
    cause = "Most of its values are small beside its largest, so its steps are coarse for them."
    return Diagnosis(cause, _WIDENING, _wider(layer), "picks ranges of least error")


_SUSPECTS: tuple[Callable[[LayerFigures], Diagnosis | None], ...] = (
    _drowned_part,
    _clipping,
    _coarse_weights,
    _wasted_range,
    _uneven_channels,
)


def diagnose(layers: Sequence[LayerFigures], is_good: bool) -> tuple[Finding, ...]:
    """The gravest first: layers that are nearly lost, then jumps in the error, then weak layers.

    A model that is not good always gets some, even where no layer stands out.
    """
    worst = worst_layers(layers)
    grave = [_own_finding(layer, layers) for own, layer in worst if own < _GRAVE_DB]
    weak = [_own_finding(layer, layers) for own, layer in worst if _GRAVE_DB <= own < SOUND_DB]
    if is_good:
        return tuple(grave + weak)[:_SHOWN]
    findings = grave + _jumps(layers) + weak or [
        _own_finding(layer, layers) for _, layer in worst[:2]
    ]
    return tuple(findings[:_SHOWN])


def _own_finding(layer: LayerFigures, layers: Sequence[LayerFigures]) -> Finding:
    found = next(filter(None, (suspect(layer) for suspect in _SUSPECTS)), None)
    cause, cure, setting, refinement = found or _coarse_steps(layer)
    kept = f"It keeps {decibels(layer.own_sqnr_db)} dB by itself"
    if layer.output_sqnr_db is not None:
        kept += f", and its error alone leaves the outputs {layer.output_sqnr_db:.1f} dB"
    wide = [layer, *(each for each in layers if layer.name in each.reads)]
    recipe = setting and _recipe(wide if setting in (_WIDEN, _IN_FLOAT) else [layer], setting)
    return Finding(layer.name, f"{kept}. {cause}", _cure(cure, refinement, layers), recipe)


def _jumps(layers: Sequence[LayerFigures]) -> list[Finding]:
    """Layers that are sound alone, but magnify the error that reaches them."""
    by_name = {layer.name: layer for layer in layers}
    jumps = []
    for layer in layers:
        operands = [by_name[name] for name in layer.reads if name in by_name]
        before = min([each.sqnr_db for each in operands] + [layer.own_sqnr_db or 0])
        if operands and layer.macs and layer.sqnr_db < min(before - _JUMP_DB, SOUND_DB):
            jumps.append((layer.sqnr_db - before, _jump_finding(layer, operands, layers)))
    return [finding for _, finding in sorted(jumps, key=lambda jump: jump[0])]


def _jump_finding(
    layer: LayerFigures, operands: Sequence[LayerFigures], layers: Sequence[LayerFigures]
) -> Finding:
    source = min(operands, key=lambda each: each.sqnr_db)
    cause = (
        f"The error jumps here, from {source.sqnr_db:.1f} to {layer.sqnr_db:.1f} dB: "
        f"its weights magnify the error in {source.name}."
    )
    if layer.shift_share > _STEADY:
        cause += f" {layer.shift_share:.0%} of the result's error is a steady shift of channels."
    cure = _cure("Widen both layers.", f"corrects biases and {_EVENS}", layers)
    return Finding(layer.name, cause, cure, _recipe([source, layer], _wider(source)))


def _cure(cure: str, refinement: str | None, layers: Sequence[LayerFigures]) -> str:
    """Refitted weights show that the model has had the default effort."""
    if refinement is None or any(layer.is_refitted for layer in layers):
        return cure
    return f"{cure} If its ranges are plain ones, the default effort is cheaper: it {refinement}."


def _wider(layer: LayerFigures) -> str:
    return _IN_FLOAT if "16" in layer.dtype else _WIDEN


def _recipe(layers: Sequence[LayerFigures], setting: str) -> str:
    patterns = list(dict.fromkeys(glob.escape(layer.layer) for layer in layers))
    match = json.dumps(patterns if len(patterns) > 1 else patterns[0], ensure_ascii=False)
    return f"[[layer]]\nmatch = {match}\n{setting}"


def worst_layers(layers: Sequence[LayerFigures]) -> list[tuple[float, LayerFigures]]:
    """By what each costs at the outputs or, where that is not known of any, by its own error.

    An error that is as large as the signal leaves the layers after it nothing to lose, so of
    several such the earliest comes first.
    """
    measured = [(x.output_sqnr_db, x) for x in layers if x.output_sqnr_db is not None]
    measured = measured or [(x.own_sqnr_db, x) for x in layers if x.own_sqnr_db is not None]
    return sorted(measured, key=lambda pair: max(pair[0], 0))


def _reach(ends: tuple[float, float]) -> float:
    return max(ends[1], 0) - min(ends[0], 0)


def _span(ends: tuple[float, float]) -> str:
    return "{:.3g} to {:.3g}".format(*ends)


def _codes(layer: LayerFigures) -> str:
    count = round((layer.codes_used or 0) * (2**16 if "16" in layer.dtype else 2**8))
    return counted(count, "code")
