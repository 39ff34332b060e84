"""Cures for the primitives that are not one TOSA operator each."""
