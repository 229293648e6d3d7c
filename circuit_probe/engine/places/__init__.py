"""Where a labelled place is in one model, and what can be put there."""
