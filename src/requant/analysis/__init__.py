"""What a model holds, and where its accuracy went."""
