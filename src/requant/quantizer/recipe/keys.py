"""The keys of a recipe, and the values that each takes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from requant.ir import DType
from requant.options import ACTIVATION_TYPES, PORT_TYPES, WEIGHT_TYPES, Effort
from requant.solver.candidates import SMALLEST_SCALE

_LARGEST = float(np.finfo(np.float32).max)


class Kind(NamedTuple):
    description: str
    admits: Callable[[Any], bool]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and abs(value) <= _LARGEST


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_list(value: object, admits: Callable[[object], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(admits, value))


def _is_range(value: Any) -> bool:
    return _is_list(value, _is_number) and len(value) == 2 and value[0] < value[1]


def _is_shapes(value: object) -> bool:
    return isinstance(value, dict) and all(_is_list(each, _is_count) for each in value.values())


def _choice(choices: Iterable[object]) -> Kind:
    words = [str(each) for each in choices]
    return Kind(" or ".join(f'"{word}"' for word in words), lambda value: value in words)


def _one_or_more(noun: str, admits: Callable[[object], bool]) -> Kind:
    return Kind(f"{noun} or a list of them", lambda value: admits(value) or _is_list(value, admits))


_FLAG = Kind("true or false", lambda value: isinstance(value, bool))
_WORD = Kind("a word in quotes", _is_name)
_NAMES = _one_or_more("a name", _is_name)
_NUMBERS = _one_or_more("a number", _is_number)

OPTION_KEYS = {
    "target": _WORD,
    "activations": _choice(ACTIVATION_TYPES),
    "weights": _choice(WEIGHT_TYPES),
    "per_tensor": _FLAG,
    "symmetric": _FLAG,
    "power_of_two": _FLAG,
    "input_type": _choice(PORT_TYPES),
    "output_type": _choice(PORT_TYPES),
    "effort": _choice(Effort),
    "min_sqnr": Kind("a number", _is_number),
    "split_outputs": _FLAG,
    "single_rounding": _FLAG,
    "mean": _NUMBERS,
    "std": _NUMBERS,
    "resize": _WORD,
    "bgr": _FLAG,
    "input_shape": Kind("a table such as { image = [1, 224, 224, 3] }", _is_shapes),
    "inputs": _NAMES,
    "outputs": _NAMES,
    "keep_layout": _FLAG,
    "threads": Kind("a whole number from 1", _is_count),
}

LAYER_KEYS = {
    "match": _NAMES,
    "activations": _choice((*ACTIVATION_TYPES, DType.FLOAT32)),
    "weights": _choice(WEIGHT_TYPES),
    "range": Kind("[low, high], with low below high", _is_range),
    "scale": Kind("a positive number", lambda value: _is_number(value) and value >= SMALLEST_SCALE),
    "zero_point": Kind("a code", lambda value: type(value) is int and -(2**15) <= value < 2**16),
}
