"""TOSA 1.0's integer profile, computing what TFLite Micro does."""
