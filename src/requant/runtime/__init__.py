"""Running graphs: primitives on generated vector code or NumPy, and the rest on LiteRT."""
