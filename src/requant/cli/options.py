"""Each argument and option, declared once for all the commands that take it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


def _path(help: str, metavar: str = "PATH", *names: str) -> Any:
    # A file that cannot be read is refused input, not a wrong call: the parser must not check.
    return Option(*names, help=help, metavar=metavar, readable=False, show_default=False)


def _file(help: str, metavar: str) -> Any:
    return Argument(help=help, metavar=metavar, readable=False, show_default=False)


def _flag(name: str, help: str) -> Any:
    return Option(name, help=help, show_default=False)


def _text(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


_PortType = Literal["float32", "int8", "uint8", "int16"]
_SAMPLES = "An .npy, .npz or CSV file, or a folder of pictures or .npy files."
_OUTPUT = "A .tflite, .h, .cc, .tosa, .mlir or .onnx file; a folder for hexagon-nn."

Model = Annotated[Path, _file("A .tflite, .onnx, .pb or .tosa file.", "MODEL")]
FloatModel = Annotated[Path, _file("The original model.", "FLOAT")]
QuantizedModel = Annotated[Path, _file("What any tool made of it.", "QUANTIZED")]
Tensor = Annotated[str, Argument(help="The name of a tensor or a layer.", metavar="TENSOR")]

Output = Annotated[Path, _path(_OUTPUT, "OUT", "-o", "--output")]
Results = Annotated[Path, _path("Where to save the outputs.", "OUT.npz", "-o", "--output")]
Report = Annotated[Path | None, _path("Write a page that shows each layer's error.", "FILE.html")]
Graphviz = Annotated[Path | None, _path("Write the constraint graph.", "FILE.dot")]
Json = Annotated[bool, _flag("--json", "Print the result as JSON.")]

Samples = Annotated[Path, _path(_SAMPLES)]
MaybeSamples = Annotated[Path | None, _path(_SAMPLES)]
Mean = Annotated[str | None, _text("Samples become (x - mean) / std.", "M[,M...]")]
Std = Annotated[str | None, _text("Like --mean, one value or one per channel.", "S[,S...]")]
Resize = Annotated[
    Literal["stretch", "crop", "letterbox"] | None,
    Option(help="How pictures of other sizes are fitted. Default: stretch."),
]
Bgr = Annotated[bool, _flag("--bgr", "Reverse the colour channels, before --mean and --std.")]
Labels = Annotated[Path | None, _path("A text or CSV file with each sample's class.")]
Count = Annotated[int, Option(help="How many samples to try.", metavar="N")]

InputShape = Annotated[
    list[str] | None, _text("Fix an input's shape. Repeatable.", "NAME=1,3,224,224")
]
Inputs = Annotated[list[str] | None, _text("Start the graph at these tensors.", "NAME[,NAME...]")]
Outputs = Annotated[list[str] | None, _text("End the graph at these tensors.", "NAME[,NAME...]")]
KeepLayout = Annotated[bool, _flag("--keep-layout", "Keep the source's layout of pictures at I/O.")]
Signature = Annotated[str | None, _text("The entry point. Default: the first.", "KEY")]

Target = Annotated[
    Literal["litert", "tflite-micro", "ethos-u", "tosa", "hexagon-nn", "qnn"] | None,
    Option(help="The runtime or device. Default: what the output's name implies."),
]
Like = Annotated[
    Literal["litert-reference", "tflite-micro", "tosa"] | None,
    Option(help="Whose arithmetic to reproduce. Default: litert-reference."),
]
Activations = Annotated[Literal["int8", "int16"] | None, Option(help="Default: int8.")]
Weights = Annotated[Literal["int8", "int4"] | None, Option(help="Default: int8.")]
InputType = Annotated[
    _PortType | None, Option(help="Default: the activations' type; convert keeps the model's.")
]
OutputType = Annotated[_PortType | None, Option(help="As --input-type.")]
PerTensor = Annotated[bool, _flag("--per-tensor", "One weight scale a layer, not one a channel.")]
Symmetric = Annotated[bool, _flag("--symmetric", "Zero points of 0 wherever kernels allow.")]
PowerOfTwo = Annotated[bool, _flag("--power-of-two", "Scales that are powers of two.")]
SingleRounding = Annotated[
    bool, _flag("--single-rounding", "For TOSA hardware without the doubleround extension.")
]
SplitOutputs = Annotated[
    bool, _flag("--split-outputs", "Split an output that mixes ranges, such as boxes and scores.")
]
Effort = Annotated[
    Literal["minmax", "default", "max"] | None,
    Option(help="minmax is plain ranges and nearest rounding; the others refine."),
]
MinSqnr = Annotated[float | None, _text("Widen the fewest layers that reach this figure.", "DB")]
Recipe = Annotated[Path | None, _path("Options, and settings by layer.", "FILE.toml")]
SaveRecipe = Annotated[Path | None, _path("Save the options and the types chosen.", "FILE.toml")]

Dequantize = Annotated[bool, _flag("--dequantize", "Save real values instead of codes.")]
Threads = Annotated[int | None, _text("Default: one a core.", "N")]
Scheduler = Annotated[str | None, _text("Work on this Dask cluster.", "ADDRESS")]
