"""TOSA 1.0's integer profile, computing what TFLite Micro does."""

from requant.targets.base import Target
from requant.targets.tosa.compiler import refusals
from requant.targets.tosa.description import TOSA_DESCRIPTION
from requant.targets.tosa.verify import verify_tosa
from requant.targets.tosa.writer import write_tosa, written_ports

TOSA = Target(
    "tosa", TOSA_DESCRIPTION, "tosa", refusals, write_tosa, verify_tosa, ports=written_ports
)
