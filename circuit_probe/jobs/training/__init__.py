"""Training a toy on text."""
