"""Reading frozen TensorFlow graphs, with protobuf alone."""

from requant.formats.graphdef.reader import read_graphdef

__all__ = ["read_graphdef"]
