"""Running graphs: floats through LiteRT, primitives through generated vector code."""
