"""Hexagon NN, the library of the Hexagon 680 to 690 DSPs."""
