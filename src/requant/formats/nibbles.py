"""Int4 values as TFLite and TOSA store them: two to a byte, the low nibble first."""

import numpy as np

from requant.ir import Array


def unpack_int4(octets: Array) -> Array:
    """Two int8 values for each uint8. Shifting down from the top of a byte extends the sign."""
    nibbles: Array = np.stack([octets << 4, octets], axis=1).view(np.int8).ravel()
    return nibbles >> 4


def pack_int4(values: Array) -> bytes:
    nibbles = np.pad(values.ravel(), (0, values.size % 2)).view(np.uint8) & 0xF
    return bytes((nibbles[0::2] | nibbles[1::2] << 4).tobytes())
