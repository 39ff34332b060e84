"""The targets that run a .tflite file: LiteRT and TFLite Micro."""

from requant.formats.tflite import write_tflite
from requant.ir import Model
from requant.passes import to_signed
from requant.quantizer.description import Description
from requant.support.errors import UnsupportedError
from requant.targets.base import REFUSAL_ADVICE, Target, WriteOptions
from requant.targets.tflite.descriptions import LITERT_DESCRIPTION, MICRO_DESCRIPTION
from requant.targets.tflite.kernel_table import Kernels
from requant.targets.tflite.kernels import LITERT_KERNELS, MICRO_KERNELS
from requant.targets.tflite.verify import verify_tflite


def _target(description: Description, kernels: Kernels, *, takes_uint8: bool) -> Target:
    name = description.name

    def write(model: Model, options: WriteOptions) -> bytes:
        model = model.map(lambda graph: kernels.fit(graph if takes_uint8 else to_signed(graph)))
        if refusals := [each for graph in model.graphs for each in kernels.refusals(graph)]:
            raise UnsupportedError(f"{name} cannot run these layers:", refusals, REFUSAL_ADVICE)
        return write_tflite(model)

    return Target(name, description, description.like, kernels.refusals, write, verify_tflite)


LITERT = _target(LITERT_DESCRIPTION, LITERT_KERNELS, takes_uint8=True)
MICRO = _target(MICRO_DESCRIPTION, MICRO_KERNELS, takes_uint8=False)
