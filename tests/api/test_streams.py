"""Models with state, from the float file to each target, judged by streaming on real runtimes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import requant
from requant import ops
from requant.cli import texts
from requant.ir import Builder, Model, Signature, State
from tests.helpers.needs import need_package, need_programs
from tests.helpers.streams import (
    PAIRS,
    floats,
    leaky_filter,
    random_steps,
    sqnr_db,
    stream_on_litert,
)

CALIBRATION, TEST = {"x": random_steps(300)}, {"x": random_steps(200, seed=1)}
INITIAL = np.arange(6, dtype=np.float32)[None]


def saved(model, path):
    requant.convert(model, path)
    return path


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    source = saved(leaky_filter(), folder / "float.tflite")
    result = requant.quantize(source, CALIBRATION, folder / "int8.tflite", state=PAIRS)
    return source, folder / "int8.tflite", result


def test_both_ports_of_a_state_are_alike_and_the_figure_is_the_streamed_one(ports):
    source, written, result = ports
    (graph,), (error,) = result.summary.graphs, result.summary.errors
    grids = {p.name: (p.dtype, p.scale, p.zero_point) for p in graph.inputs + graph.outputs}
    assert graph.state == PAIRS
    assert [grids[port] for port in PAIRS] == [grids[port] for port in PAIRS.values()]
    streamed = sqnr_db(*(stream_on_litert(each, TEST["x"], PAIRS) for each in (source, written)))
    assert [each.name for each in error.outputs] == ["y"]
    assert streamed > 22
    assert error.outputs[0].sqnr_db == pytest.approx(streamed, abs=3)


def test_the_reason_for_a_state_s_scale_is_told(ports):
    explanation = requant.explain(ports[0], "level", CALIBRATION, state=PAIRS, effort="minmax")
    assert "next_level is copied to level for the next step" in str(explanation)


def test_run_and_the_executor_stream_as_litert_does(ports):
    _, written, _ = ports
    wanted = stream_on_litert(written, TEST["x"], PAIRS)
    found = requant.run(written, TEST, state=PAIRS, like="litert-reference", dequantize=True)
    assert_array_equal(found["y"], wanted)
    executor = requant.Executor(written, "litert-reference")  # It finds the pairs by itself.
    for parts in ([200], [1, 1, 98, 100]):
        pieces = np.split(TEST["x"], np.cumsum(parts)[:-1])
        steps = [executor.run({"x": each}, dequantize=True)["y"] for each in pieces]
        assert_array_equal(np.concatenate(steps), wanted)
        executor.reset()


def test_each_file_of_a_folder_is_a_stream(ports, tmp_path):
    clips = [random_steps(steps, seed=steps) for steps in (30, 7, 600)]
    for number, clip in enumerate(clips):
        np.savez(tmp_path / f"{number}.npz", x=clip)
    wanted = np.concatenate([stream_on_litert(ports[0], clip, PAIRS) for clip in clips])
    assert_allclose(requant.run(ports[0], tmp_path, state=PAIRS)["y"], wanted, atol=1e-4)


def test_compare_streams_and_shows_the_error_against_time(ports, tmp_path):
    source, written, _ = ports
    options = {"like": "litert-reference", "report": tmp_path / "report.html"}
    comparison = requant.compare(source, written, TEST, **options)
    wanted, found = (stream_on_litert(each, TEST["x"], PAIRS) for each in (source, written))
    ((output,), (drift,)) = comparison.outputs, comparison.drift
    assert output.sqnr_db == pytest.approx(sqnr_db(wanted, found), abs=0.01)
    last = 10 * np.log10(wanted.var() / np.mean(np.square(found - wanted)[-2:]))
    assert (drift.steps, drift.sqnr_db[-1]) == (2, pytest.approx(last, abs=0.01))
    assert "Error against time" in options["report"].read_text()


def test_a_state_that_int8_would_lose_gets_16_bits(tmp_path):
    source, written = saved(leaky_filter(leak=0.999), tmp_path / "f.tflite"), tmp_path / "q.tflite"
    result = requant.quantize(source, {"x": random_steps(300)}, written, state=PAIRS)
    (graph,) = result.summary.graphs
    assert {p.name: p.dtype for p in graph.inputs}["level"] == "int16"
    assert not graph.float_layers
    assert sqnr_db(*(stream_on_litert(x, TEST["x"], PAIRS) for x in (source, written))) > 25


def test_a_cell_that_runs_away_is_saturated():
    b = Builder()
    x, cell = b.input("x", floats(1, 8)), b.input("cell", floats(1, 16))
    kept = b.add(ops.Mul(), cell, b.constant(np.r_[1, np.full(15, 0.5)]))
    added = b.add(ops.Concat(1), b.constant([[5.0] + [0.0] * 7]), x)
    total = b.add(ops.Add(), kept, added)
    outputs = {"y": b.add(ops.Tanh(), total), "next": total}
    model = Model((b.finish(outputs, states=[State("cell", "next")]),))
    plain, refined = (
        requant.quantize(model, CALIBRATION, activations="int16", effort=each).summary
        for each in ("minmax", "default")
    )
    assert refined.graphs[0].inputs[1].scale < plain.graphs[0].inputs[1].scale / 8
    assert refined.errors[0].outputs[0].largest_error < plain.errors[0].outputs[0].largest_error / 8


def test_port_types_leave_states_alone(ports):
    result = requant.convert(ports[2], input_type="float32", output_type="float32")
    (graph,) = result.summary.graphs
    assert [p.name for p in graph.inputs + graph.outputs if p.dtype == "float32"] == ["x", "y"]


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_variables_stay_variables_with_their_initial_values(activations, tmp_path):
    source = saved(leaky_filter(variables=True, initial=INITIAL), tmp_path / "float.tflite")
    written = tmp_path / "integer.tflite"
    result = requant.quantize(source, CALIBRATION, written, activations=activations)
    (graph,) = result.summary.graphs
    assert [p.name for p in graph.inputs + graph.outputs] == ["x", "y"]
    assert [p.dtype for p in graph.variables] == [activations] * 2
    wanted, found = (stream_on_litert(each, TEST["x"][:40]) for each in (source, written))
    assert sqnr_db(wanted, found) > 22
    need_package("tflite_micro")
    assert {each.status for each in requant.verify(written, TEST).checks} == {"passed"}


def test_a_variable_that_entry_points_share_stays_in_float():
    model = leaky_filter(variables=True)
    signatures = tuple(Signature(key, i, ("x",), ("y",)) for i, key in enumerate("ab"))
    result = requant.quantize(Model(model.graphs * 2, signatures), CALIBRATION, effort="minmax")
    assert {p.dtype for graph in result.summary.graphs for p in graph.variables} == {"float32"}


@pytest.mark.parametrize(
    ("target", "name", "package"),
    [("tosa", "m.tosa", "tosa_tools"), ("qnn", "m.onnx", "onnx"), ("hexagon-nn", "m", "requant")],
)
def test_a_target_without_variables_gets_ports(target, name, package, tmp_path):
    need_package(package)
    model = leaky_filter(variables=True)
    result = requant.quantize(model, CALIBRATION, tmp_path / name, target=target, effort="minmax")
    assert result.summary.graphs[0].state == PAIRS
    assert requant.compare(model, tmp_path / name, TEST).outputs[0].sqnr_db > 22


def swapping_states():
    """Each state takes the other's place, and a result is one of them as it was."""
    b = Builder()
    x, first, second = (b.input(name, floats(1, 8)) for name in ("x", "first", "second"))
    outputs = {"y": second, "new_first": b.add(ops.Sub(), x, second), "new_second": first}
    states = [State("first", "new_first"), State("second", "new_second")]
    return Model((b.finish(outputs, states=states),))


@pytest.mark.parametrize(
    "model", [leaky_filter(variables=True, initial=INITIAL), swapping_states()]
)
def test_generated_c_keeps_the_state_in_its_arena(model, tmp_path):
    need_programs("cc")
    requant.quantize(model, CALIBRATION, tmp_path / "c", target="c", effort="minmax")
    assert "MODEL_INPUTS 1" in (tmp_path / "c/model.h").read_text()
    verification = requant.verify(tmp_path / "c", TEST)
    assert verification.passed
    assert verification.checks[0].compared >= 400


@pytest.mark.parametrize("pairs", [{"past": "next"}, {}])
def test_both_ends_of_a_state_keep_one_layout(pairs, tmp_path):
    """Only the input reaches a convolution as a picture, so alone it would become NHWC."""
    need_package("onnx")
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        step (float[1,2,3,4] x, float[1,2,3,4] past) => (float[1,1,3,4] y, float[1,2,3,4] next)
        <float[1,2,1,1] w = {1, -2}, int64[4] shape = {1, 2, 3, 4}, int64[1] flat = {24}> {
            y = Conv(past, w)
            row = Reshape(x, flat)
            squashed = Tanh(row)
            next = Reshape(squashed, shape)
        }""")
    onnx.save(model, tmp_path / "step.onnx")
    x = np.random.default_rng(0).normal(size=(40, 2, 3, 4)).astype(np.float32)
    result = requant.quantize(tmp_path / "step.onnx", {"x": x}, state=pairs, effort="minmax")
    found = requant.run(result, {"x": x}, dequantize=True)["y"].reshape(40, 3, 4)
    assert_allclose(found[1:], np.tanh(x[:-1, 0]) - 2 * np.tanh(x[:-1, 1]), atol=0.1)


def two_alike_states():
    b = Builder()
    x, h, c = (b.input(name, floats(1, 8)) for name in ("x", "h_in", "c_in"))
    cell = b.add(ops.Add(), x, c)
    hidden = b.add(ops.Tanh(), b.add(ops.Add(), cell, h))
    return Model((b.finish({"c_out": cell, "h_out": hidden}),))


def test_a_lone_cell_is_judged_by_its_states():
    pairs = {"h_in": "h_out", "c_in": "c_out"}
    result = requant.quantize(two_alike_states(), CALIBRATION, state=pairs, effort="minmax")
    assert [each.name for each in result.summary.errors[0].outputs] == ["c_out", "h_out"]


def test_a_pairing_that_is_in_doubt_is_proposed():
    with pytest.raises(requant.SamplesError, match="--state h_in=h_out --state c_in=c_out"):
        requant.quantize(two_alike_states(), CALIBRATION)


def test_an_input_that_nothing_can_feed_is_named():
    b = Builder()
    y = b.add(ops.Mul(), b.input("x", floats(1, 8)), b.input("gain", floats(1, 1)))
    with pytest.raises(requant.SamplesError, match=r"(?s)no samples for gain.*to feed gain"):
        requant.quantize(Model((b.finish([y]),)), CALIBRATION)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"level": "y"}, r"\[1, 6\], but y is float32\[1, 4\].*--state level=next_level"),
        ({"levl": "next_level"}, r"no input 'levl'.*level"),
        ({"level": "next"}, "no output 'next'"),
        ({"next_level": "level"}, "write --state level=next_level"),
        ({**PAIRS, "x": "next_last"}, "no input for the samples"),
    ],
)
def test_a_bad_pair_is_refused(pairs, message):
    with pytest.raises(requant.UsageError, match=message):
        requant.quantize(leaky_filter(), CALIBRATION, state=pairs)


def test_a_recipe_keeps_the_pairs(ports, tmp_path):
    recipe = tmp_path / "recipe.toml"
    requant.quantize(ports[0], CALIBRATION, state=PAIRS, effort="minmax", save_recipe=recipe)
    summary = requant.quantize(ports[0], CALIBRATION, recipe=recipe).summary
    assert summary.graphs[0].state == PAIRS
    assert not any("lack" in note for note in summary.notes)


def test_the_summary_adds_the_plain_figure_of_a_stream_with_a_large_mean(tmp_path):
    source, written = saved(leaky_filter(), tmp_path / "f.tflite"), tmp_path / "q.tflite"
    offset = {"x": CALIBRATION["x"] / 8 + 1}
    result = requant.quantize(source, offset, written, state=PAIRS, effort="minmax")
    wanted, found = (stream_on_litert(each, offset["x"], PAIRS) for each in (source, written))
    plain = 10 * np.log10(np.square(wanted).sum() / np.square(found - wanted).sum())
    (error,) = result.summary.errors
    assert error.plain_sqnrs_db == {"y": pytest.approx(plain, abs=1.5)}
    assert error.outputs[0].sqnr_db < plain - 3
    line = f"Taken whole and with its mean, y has {error.plain_sqnrs_db['y']:.1f} dB."
    assert line in texts.summary(result.summary, written)
