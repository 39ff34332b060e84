"""Operators to integer primitives, for a named arithmetic."""
