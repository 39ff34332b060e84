"""The commands: each calls the public function of its name, and prints the result."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

import requant
from requant.cli import texts
from requant.cli.parameters import argument, path_option, taking
from requant.cli.terminal import complain, say, say_json
from requant.options import (
    CompareOptions,
    ConvertOptions,
    ExplainOptions,
    InspectOptions,
    QuantizeCommandOptions,
    RunOptions,
    VerifyOptions,
)
from requant.support.diagnostics import collect_remarks

_SAMPLES = path_option("An .npy, .npz, CSV, sound or picture file, or a folder of them.")
_OUTPUT = "A .tflite, .h, .c, .cc, .tosa, .mlir or .onnx file; a folder for C or hexagon-nn."

ModelFile = Annotated[
    Path,
    argument("A .tflite, .keras, .h5, .onnx, .pt2, .pb or .tosa file, or a SavedModel.", "MODEL"),
]
Output = Annotated[Path, path_option(_OUTPUT, "OUT", "-o", "--output")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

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
@taking(QuantizeCommandOptions)
def quantize(
    model: ModelFile,
    output: Output,
    samples: Annotated[Path | None, _SAMPLES] = None,
    json: Json = False,
    **keywords: object,
) -> None:
    """Turn a float or quantization-aware model into an integer one."""
    summary = requant.quantize(model, samples, output, **keywords).summary
    _show(summary, texts.summary(summary, output), summary.warnings, json)


@app.command()
@taking(ConvertOptions)
def convert(model: ModelFile, output: Output, json: Json = False, **keywords: object) -> None:
    """Give a model another format or other I/O types."""
    summary = requant.convert(model, output, **keywords).summary
    _show(summary, texts.summary(summary, output), summary.warnings, json)


@app.command()
@taking(RunOptions, unlisted=["labels"])
def run(
    model: ModelFile,
    samples: Annotated[Path, _SAMPLES],
    output: Annotated[Path, path_option("Where to save the outputs.", "OUT.npz", "-o", "--output")],
    json: Json = False,
    **keywords: object,
) -> None:
    """Compute what the device would output."""
    with collect_remarks() as remarks:
        arrays = requant.run(model, samples, output, **keywords)
    saved = [{"name": k, "dtype": v.dtype.name, "shape": v.shape} for k, v in arrays.items()]
    figures = {"outputs": saved, "notes": remarks.notes, "warnings": remarks.warnings}
    _show(figures, texts.results(arrays, output, remarks.notes), remarks.warnings, json)


@app.command()
@taking(CompareOptions)
def compare(
    float_model: Annotated[Path, argument("The original model.", "FLOAT")],
    quantized_model: Annotated[Path, argument("What any tool made of it.", "QUANTIZED")],
    samples: Annotated[Path, _SAMPLES],
    json: Json = False,
    **keywords: object,
) -> None:
    """Show the error of each output and layer, and any accuracy lost."""
    comparison = requant.compare(float_model, quantized_model, samples, **keywords)
    _show(comparison, texts.comparison(comparison), comparison.warnings, json)


@app.command()
@taking(VerifyOptions, unlisted=["labels"])
def verify(
    model: ModelFile,
    samples: Annotated[Path | None, _SAMPLES] = None,
    json: Json = False,
    **keywords: object,
) -> None:
    """Hold requant's executor against each installed real runtime."""
    verification = requant.verify(model, samples, **keywords)
    _show(verification, texts.verification(verification), (), json)
    if not verification.passed:
        complain("error", texts.verification_failure(verification, model))
        raise typer.Exit(1)


@app.command()
@taking(ExplainOptions, unlisted=["labels", "single_rounding", "name", "ram", "flash"])
def explain(
    model: ModelFile,
    tensor: Annotated[str, argument("The name of a tensor or a layer.", "TENSOR")],
    samples: Annotated[Path | None, _SAMPLES] = None,
    json: Json = False,
    **keywords: object,
) -> None:
    """Say why a tensor gets its type, scale and zero point."""
    explanation = requant.explain(model, tensor, samples, **keywords)
    _show(explanation, str(explanation).splitlines(), (), json)


@app.command()
@taking(InspectOptions)
def inspect(model: ModelFile, json: Json = False, **keywords: object) -> None:
    """List a model's I/O, operators, costs and fit to each target."""
    inspection = requant.inspect(model, **keywords)
    _show(inspection, texts.inspection(inspection), inspection.warnings, json)


def _show(result: object, lines: Iterable[str], warnings: Sequence[str], as_json: bool) -> None:
    if as_json:
        say_json(result)
    else:
        say(lines)
    for warning in warnings:
        complain("warning", warning)
