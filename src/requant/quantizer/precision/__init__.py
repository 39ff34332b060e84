"""Mixed precision: which layers need wider types than the rest. Choices are a recipe's entries."""
