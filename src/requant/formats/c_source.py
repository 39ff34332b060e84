"""Names and bytes as C source, and a TFLite model as an array for firmware."""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from requant.formats.tflite import operator_names, read_tflite
from requant.formats.tflite.micro import MICRO_OPERATORS
from requant.ir import Graph
from requant.support.diagnostics import collect_remarks

# Without * and ?, a name can neither open or close a comment nor spell a trigraph.
_HARMLESS = frozenset((string.ascii_letters + string.digits + " _-+.,:;/()[]").encode())
_DECIMALS = [f"{byte}," for byte in range(256)]
_BYTES_PER_LINE = 24


def c_string(text: str) -> str:
    """A string literal, safe inside a comment too, whatever a model calls its layers."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(c) if c in _HARMLESS else f"\\{c:03o}" for c in encoded) + '"'


def c_identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def c_bytes(data: bytes) -> str:
    """The lines of an array's initializer."""
    rows = (data[at : at + _BYTES_PER_LINE] for at in range(0, len(data), _BYTES_PER_LINE))
    return "\n".join("    " + "".join(map(_DECIMALS.__getitem__, row)) for row in rows)


_HEADER = """\
/* A TFLite model, written by requant. The array is static: include this in one source file.
{about} *
 * To register its operators:
 *
 *   tflite::MicroMutableOpResolver<{NAME}_OPERATOR_COUNT> resolver;
 *   {NAME}_ADD_OPERATORS(resolver);
 */
#ifndef {NAME}_H_
#define {NAME}_H_

{macros}
#define {NAME}_ADD_OPERATORS(resolver) do {{ \\
{calls}}} while (0)

#if defined(__cplusplus)
alignas(16)
#elif defined(__GNUC__)
__attribute__((aligned(16), unused))
#else
_Alignas(16)
#endif
static const unsigned char {name}_data[] = {{
{data}
}};

#endif
"""

_SOURCE = """\
/* A TFLite model, written by requant.
{about} *
 * To register its operators:
 *
 *   tflite::MicroMutableOpResolver<{count}> resolver;
{calls} */

/* Copy these declarations to where the model is used. */
extern const unsigned char {name}_data[];
{declarations}
{definitions}
alignas(16) const unsigned char {name}_data[] = {{
{data}
}};
"""


class _Constant(NamedTuple):
    type: str
    name: str
    value: str


def write_c_array(flatbuffer: bytes, stem: str, suffix: str) -> bytes:
    """A header for C or C++ if `suffix` is ".h", and otherwise C++ source. Names start `stem`."""
    with collect_remarks():  # whoever made the model has said all that there is to say
        graph = read_tflite(flatbuffer).graphs[0]
    name, operators = c_identifier(stem).lower(), sorted(operator_names(flatbuffer))
    methods = [MICRO_OPERATORS[each] for each in operators if each in MICRO_OPERATORS]
    constants = [
        _Constant("unsigned int", f"{name}_data_size", f"{len(flatbuffer)}u"),
        _Constant("int", f"{name}_operator_count", str(len(operators))),
        *_port_constants(graph, name),
    ]
    about = "".join(f" *{line}\n" for line in _about(graph, operators))
    common = {"name": name, "about": about, "data": c_bytes(flatbuffer)}
    if suffix == ".h":
        return _HEADER.format(
            NAME=name.upper(),
            macros="".join(f"#define {c.name.upper()} ({c.value})\n" for c in constants),
            calls="".join(f"    (resolver).{method}(); \\\n" for method in methods),
            **common,
        ).encode()
    return _SOURCE.format(
        count=len(operators),
        calls="".join(f" *   resolver.{method}();\n" for method in methods),
        declarations="".join(f"extern const {c.type} {c.name};\n" for c in constants),
        definitions="".join(f"const {c.type} {c.name} = {c.value};\n" for c in constants),
        **common,
    ).encode()


def _about(graph: Graph, operators: list[str]) -> Iterator[str]:
    yield ""
    for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for index, (port, value) in enumerate(ports.items()):
            yield f" {role} {index}, {c_string(port)}: {value.type}"
    yield " A code stands for the real value scale * (code - zero point)."
    for operator in operators:
        if operator not in MICRO_OPERATORS:
            yield f" TFLite Micro has no {c_string(operator)}: register a kernel of your own."


def _port_constants(graph: Graph, name: str) -> Iterator[_Constant]:
    for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for index, value in enumerate(ports.values()):
            prefix = f"{name}_{role}{index}"
            yield _Constant("int", f"{prefix}_length", str(value.type.size))
            if value.is_quantized and value.quantization.axis is None:
                yield _Constant("float", f"{prefix}_scale", f"{value.scale:.8e}f")
                yield _Constant("int", f"{prefix}_zero_point", str(value.zero_point))
