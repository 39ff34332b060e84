"""Ceilings on what a file may ask for, far above real models and checked before memory is taken."""

MAX_FILE_BYTES = 2**31 - 1  # also the limit of a flatbuffer and of a protobuf message
MAX_TENSOR_ELEMENTS = 2**29
MAX_RANK = 8
MAX_NODES = 100_000
MAX_DECOMPRESSED_BYTES = 2**36  # of one array of samples, which is unpacked to disk
