from dataclasses import dataclass
from typing import Annotated, get_args

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from requant.cli.parameters import taking
from requant.ir import DType
from requant.lowering import ARITHMETICS
from requant.options import Count, Like, QuantizeOptions
from requant.support.declarations import Help
from requant.support.errors import UsageError
from tests.helpers.option_table import PAGE, render


@dataclass(frozen=True, kw_only=True)
class WithRounds(QuantizeOptions):
    most_rounds: Annotated[Count, Help("How long to search.")] = 1


def test_one_field_makes_a_flag_a_keyword_and_their_check():
    app, received = typer.Typer(rich_markup_mode=None), []

    @app.command()
    @taking(WithRounds)
    def command(**keywords):
        received.append(WithRounds.of(keywords))

    assert "How long to search." in CliRunner().invoke(app, ["--help"]).output
    CliRunner().invoke(app, ["--most-rounds", "3"], catch_exceptions=False)
    assert received == [WithRounds(given={"most_rounds"}, most_rounds=3)]
    with pytest.raises(UsageError, match="--most-rounds cannot be 0"):
        WithRounds.of({"most_rounds": 0})


def test_numpy_values_and_single_values_will_do():
    keywords = {"activations": np.int16, "mean": np.ones((3, 1, 1)), "std": 2, "inputs": "x"}
    options = QuantizeOptions.of(keywords | {"threads": np.int64(2), "effort": None})
    assert (options.activations, options.threads) == (DType.INT16, 2)
    assert (options.mean, options.std, options.inputs) == ((1, 1, 1), (2,), ("x",))
    assert options.given == {*keywords, "threads"}


def test_what_was_given_overrides_a_recipe_even_at_its_default():
    recipe = QuantizeOptions.of({"per_tensor": True, "symmetric": True})
    options = QuantizeOptions.of({"per_tensor": False}).filled_from(recipe)
    assert (options.per_tensor, options.symmetric) == (False, True)


def test_every_arithmetic_can_be_named():
    assert set(get_args(Like)) == ARITHMETICS.keys()


def test_the_manual_lists_the_options():
    assert PAGE.read_text() == render(), "run: python -m tests.helpers.option_table"
