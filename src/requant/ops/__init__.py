"""Operators, by family: attributes, shape rule, and meaning on real values.

Whatever a family's module defines is `ops.Name`, so there is no list to keep.
"""

# ruff: noqa: F403
from requant.ops.binary import *
from requant.ops.conversion import *
from requant.ops.evaluation import *
from requant.ops.linear import *
from requant.ops.loops import *
from requant.ops.movement import *
from requant.ops.opaque import *
from requant.ops.pointwise import *
from requant.ops.recurrent import *
from requant.ops.reduction import *
from requant.ops.resize import *
from requant.ops.shapes import AlongAxis as AlongAxis
from requant.ops.shapes import Windowed as Windowed
