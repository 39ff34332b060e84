"""The public functions. Each command of the command line is a thin shell over one of them."""
