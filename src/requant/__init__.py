"""A quantization compiler for neural networks on small devices."""
