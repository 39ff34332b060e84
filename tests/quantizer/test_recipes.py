import pytest

from requant.ir import DType, Quantization
from requant.options import Effort
from requant.support.errors import UsageError
from tests.helpers.nets import pictures, separable
from tests.helpers.quantizing import quantize

GRAPH = separable(10)


@pytest.fixture
def follow(tmp_path):
    def follow(*entries, **options):
        path = tmp_path / "recipe.toml"
        path.write_text("\n[[layer]]\n".join(["version = 1", *entries]))
        return quantize(GRAPH, pictures(GRAPH, 16), recipe=path, **options)

    return follow


def test_patterns_set_types_and_the_later_entry_holds(follow):
    outcome = follow(
        "match = '*i*'\nactivations = 'int16'",
        "match = 'wide'\nactivations = 'int8'\nweights = 'int4'",
        "match = ['logits']\nactivations = 'float32'",
    )
    types = [str(outcome[name].dtype) for name in ("first", "depthwise", "mix", "wide")]
    assert types == ["int16", "int16", "int16", "int8"]
    assert outcome["wide"].producer.inputs[1].dtype is DType.INT4
    assert "Left in float, as asked: logits." in outcome.remarks.notes
    assert outcome.sqnr(GRAPH, pictures(GRAPH, 16)) > 15


@pytest.mark.parametrize("effort", [Effort.MINMAX, Effort.DEFAULT])
def test_ranges_and_scales_are_kept_exactly(follow, effort):
    outcome = follow(
        "match = 'x'\nscale = 0.0078125\nzero-point = -1",
        "match = 'first'\nrange = [0, 5.1]",
        "match = 'logits'\nscale = 0.025",
        effort=effort,
        min_sqnr=0,
    )
    assert outcome["x"].quantization == Quantization.per_tensor(2**-7, -1)
    assert outcome["first"].quantization == Quantization.per_tensor(0.02, -128)
    assert outcome["logits"].quantization == Quantization.per_tensor(0.025)


def test_a_recipe_overrides_what_int4_would_spare(follow):
    outcome = follow("match = 'first'\nweights = 'int4'", weights=DType.INT4)
    assert outcome["first"].producer.inputs[1].dtype is DType.INT4
    assert not any("first" in each for each in outcome.remarks.notes)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("match = ['mix', 'depthwize*']\nweights = 'int8'", "Did you mean 'depthwise'"),
        ("match = 'mean'\nweights = 'int4'", "no layer with weights"),
        ("match = 'x'\nactivations = 'int16'", "only inputs"),
    ],
)
def test_an_entry_must_act_on_something(follow, entry, message):
    with pytest.raises(UsageError, match=rf"recipe.toml, \[\[layer\]\] 1: .*{message}"):
        follow(entry)
