"""What is measured during a forward pass."""
