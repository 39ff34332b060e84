"""The runtimes whose integers requant reproduces, a file for each."""

from requant.lowering.arithmetics.litert import LITERT, LITERT_BY_MACHINE
from requant.lowering.arithmetics.litert_reference import LITERT_REFERENCE
from requant.lowering.arithmetics.tflite_micro import TFLITE_MICRO
from requant.lowering.arithmetics.tosa import TOSA

ARITHMETICS = {
    each.name: each
    for each in (LITERT, *LITERT_BY_MACHINE.values(), LITERT_REFERENCE, TFLITE_MICRO, TOSA)
}
