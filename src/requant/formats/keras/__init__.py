"""Keras 2 and 3, as `.keras` or `.h5`, read without Keras. No code in a file is ever run.

files.py    opens either container, and finds each layer's weights in it
parser.py   turns the nested models of the configuration into one list of nodes
reader.py   offers those to the importer, with the readers of layers/
"""

from requant.formats.keras.hdf5 import HDF5_MAGIC
from requant.formats.keras.reader import read_keras

__all__ = ["HDF5_MAGIC", "read_keras"]
