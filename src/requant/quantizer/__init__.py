"""Calibrate, state the constraints, refine, apply."""
