"""The commands. Their parameters are those of the public functions, and are passed on by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

import requant
from requant.cli import options as o
from requant.cli import texts
from requant.cli.parsing import keywords
from requant.cli.terminal import complain, say, say_json
from requant.support.diagnostics import collect_remarks

_Result = TypeVar("_Result")

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say([f"requant {requant.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize a neural network for a small device, and compute exactly what the device will."""


@app.command()
def quantize(
    model: o.Model,
    output: o.Output,
    samples: o.MaybeSamples = None,
    target: o.Target = None,
    activations: o.Activations = None,
    weights: o.Weights = None,
    per_tensor: o.PerTensor = False,
    symmetric: o.Symmetric = False,
    power_of_two: o.PowerOfTwo = False,
    input_type: o.InputType = None,
    output_type: o.OutputType = None,
    split_outputs: o.SplitOutputs = False,
    effort: o.Effort = None,
    min_sqnr: o.MinSqnr = None,
    recipe: o.Recipe = None,
    save_recipe: o.SaveRecipe = None,
    single_rounding: o.SingleRounding = False,
    mean: o.Mean = None,
    std: o.Std = None,
    resize: o.Resize = None,
    bgr: o.Bgr = False,
    labels: o.Labels = None,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    threads: o.Threads = None,
    scheduler: o.Scheduler = None,
    report: o.Report = None,
    json: o.Json = False,
) -> None:
    """Turn a float or quantization-aware model into an integer one."""
    summary = _call(requant.quantize, locals()).summary
    _show(summary, texts.summary(summary, output), summary.warnings, json)


@app.command()
def convert(
    model: o.Model,
    output: o.Output,
    target: o.Target = None,
    input_type: o.InputType = None,
    output_type: o.OutputType = None,
    single_rounding: o.SingleRounding = False,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    json: o.Json = False,
) -> None:
    """Give a model another format or other I/O types."""
    summary = _call(requant.convert, locals()).summary
    _show(summary, texts.summary(summary, output), summary.warnings, json)


@app.command()
def run(
    model: o.Model,
    samples: o.Samples,
    output: o.Results,
    like: o.Like = None,
    dequantize: o.Dequantize = False,
    signature: o.Signature = None,
    mean: o.Mean = None,
    std: o.Std = None,
    resize: o.Resize = None,
    bgr: o.Bgr = False,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    threads: o.Threads = None,
    scheduler: o.Scheduler = None,
    json: o.Json = False,
) -> None:
    """Compute what the device would output."""
    given = dict(locals())
    with collect_remarks() as remarks:
        arrays = _call(requant.run, given)
    saved = [{"name": k, "dtype": v.dtype.name, "shape": v.shape} for k, v in arrays.items()]
    figures = {"outputs": saved, "notes": remarks.notes, "warnings": remarks.warnings}
    _show(figures, texts.results(arrays, output, remarks.notes), remarks.warnings, json)


@app.command()
def compare(
    float_model: o.FloatModel,
    quantized_model: o.QuantizedModel,
    samples: o.Samples,
    labels: o.Labels = None,
    like: o.Like = None,
    signature: o.Signature = None,
    mean: o.Mean = None,
    std: o.Std = None,
    resize: o.Resize = None,
    bgr: o.Bgr = False,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    threads: o.Threads = None,
    scheduler: o.Scheduler = None,
    report: o.Report = None,
    json: o.Json = False,
) -> None:
    """Show the error of each output and layer, and any accuracy lost."""
    comparison = _call(requant.compare, locals())
    _show(comparison, texts.comparison(comparison), comparison.warnings, json)


@app.command()
def verify(
    model: o.Model,
    samples: o.MaybeSamples = None,
    count: o.Count = 4,
    mean: o.Mean = None,
    std: o.Std = None,
    resize: o.Resize = None,
    bgr: o.Bgr = False,
    json: o.Json = False,
) -> None:
    """Hold requant's executor against each installed real runtime."""
    verification = _call(requant.verify, locals())
    _show(verification, texts.verification(verification), (), json)
    if not verification.passed:
        complain("error", texts.verification_failure(verification, model))
        raise typer.Exit(1)


@app.command()
def explain(
    model: o.Model,
    tensor: o.Tensor,
    samples: o.MaybeSamples = None,
    target: o.Target = None,
    activations: o.Activations = None,
    weights: o.Weights = None,
    per_tensor: o.PerTensor = False,
    symmetric: o.Symmetric = False,
    power_of_two: o.PowerOfTwo = False,
    input_type: o.InputType = None,
    output_type: o.OutputType = None,
    split_outputs: o.SplitOutputs = False,
    effort: o.Effort = None,
    min_sqnr: o.MinSqnr = None,
    recipe: o.Recipe = None,
    mean: o.Mean = None,
    std: o.Std = None,
    resize: o.Resize = None,
    bgr: o.Bgr = False,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    threads: o.Threads = None,
    graphviz: o.Graphviz = None,
    json: o.Json = False,
) -> None:
    """Say why a tensor gets its type, scale and zero point."""
    explanation = _call(requant.explain, locals())
    _show(explanation, str(explanation).splitlines(), (), json)


@app.command()
def inspect(
    model: o.Model,
    target: o.Target = None,
    input_shape: o.InputShape = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    keep_layout: o.KeepLayout = False,
    json: o.Json = False,
) -> None:
    """List a model's I/O, operators, costs and fit to each target."""
    inspection = _call(requant.inspect, locals())
    _show(inspection, texts.inspection(inspection), inspection.warnings, json)


def _call(function: Callable[..., _Result], parameters: Mapping[str, Any]) -> _Result:
    return function(**keywords(parameters))


def _show(result: object, lines: Iterable[str], warnings: Sequence[str], as_json: bool) -> None:
    if as_json:
        say_json(result)
    else:
        say(lines)
    for warning in warnings:
        complain("warning", warning)
