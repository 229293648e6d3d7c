"""What a user asks of a model. Each analysis runs it, or reads its weights, and gives tables."""
