from contextlib import suppress

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from requant.ir import DType
from requant.options import QuantizeOptions
from requant.quantizer.recipe import Entry, Recipe, format_recipe, read_recipe
from requant.quantizer.recipe.document import LAYER_KEYS, OPTION_KEYS
from requant.support.errors import UsageError

FULL = """
version = 1
per-tensor = true
power_of_two = false
mean = [1, 2.5]
input-shape = { "a b" = [1, 8] }

[[layer]]
match = "head/*"
activations = "int16"
range = [0, 6.5]

[[layer]]
match = ["x", "y"]
scale = 0.5
zero-point = -3
"""
LAYER = 'version = 1\n[[layer]]\nmatch = "a"\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "recipe.toml"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_recipe(path)

    return read


def test_a_recipe_holds_options_and_entries(read):
    assert read(FULL) == Recipe(
        QuantizeOptions(
            given={"per_tensor", "power_of_two", "mean", "input_shape"},
            per_tensor=True,
            mean=(1, 2.5),
            input_shape={"a b": (1, 8)},
        ),
        (
            Entry(("head/*",), DType.INT16, range=(0, 6.5)),
            Entry(("x", "y"), scale=0.5, zero_point=-3),
        ),
    )
    assert read(format_recipe(read(FULL))) == read(FULL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("effort = 'max'", "names no version"),
        ("version = 2", "its version is 2"),
        ("version = true", "its version is true"),
        ("version = ", "not TOML"),
        (b"\xff\xfe", "not TOML"),
        ("a = " + "[" * 5000, "not TOML"),
        ("version = 1\nper-tensr = true", "Did you mean 'per-tensor'"),
        ("version = 1\n[[layers]]", "Did you mean 'layer'"),
        ("version = 1\n[layer]", r"Start each with \[\[layer\]\]"),
        ("version = 1\nbgr = 1", "bgr cannot be 1. Give true or false"),
        ("version = 1\nper-tensor = true\nper_tensor = true", "given twice"),
        ("version = 1\n[[layer]]\nscale = 1", "names no layers"),
        (LAYER, "decides nothing"),
        (LAYER + "wieghts = 'int4'", r"\[\[layer\]\] 1: .* Did you mean 'weights'"),
        (LAYER + "effort = 'max'", "above the first"),
        (LAYER + "weights = 'int2'", '"int8" or "int4"'),
        (LAYER + "range = [1, 0]", "low below high"),
        (LAYER + "range = [0, inf]", "low below high"),
        (LAYER + "scale = nan", "positive"),
        (LAYER + "zero-point = 3", "no scale"),
        (LAYER + "scale = 1\nrange = [0, 1]", "Keep one"),
        (LAYER + "scale = 1\nactivations = 'float32'", "a float layer"),
    ],
    ids=lambda each: each[-24:],
)
def test_a_wrong_recipe_is_explained(read, text, message):
    with pytest.raises(UsageError, match=f"recipe.toml.*{message}"):
        read(text)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(min_size=1))
def test_any_name_survives_saving(read, name):
    recipe = Recipe(QuantizeOptions.of({"inputs": name}), (Entry((name,), weights=DType.INT4),))
    assert read(format_recipe(recipe)) == recipe


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "int8", "float32", "*"]),
    lambda each: st.lists(each, max_size=2) | st.dictionaries(st.just("x"), each),
    max_leaves=3,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from([*OPTION_KEYS, "layer"]), VALUES, max_size=1),
    st.dictionaries(st.sampled_from([*LAYER_KEYS]), VALUES, max_size=3),
)
def test_any_values_are_read_or_refused(read, options, fields):
    text = tomli_w.dumps({"version": 1, "layer": [{"match": "a", **fields}], **options})
    with suppress(UsageError):
        recipe = read(text)
        again = read(format_recipe(recipe))
        assert (again.options.filled_from(recipe.options), again.layers) == (
            recipe.options,
            recipe.layers,
        )
        assert recipe.options.given - again.options.given <= {
            "min_sqnr",
            "threads",
            "inputs",
            "outputs",
        }
