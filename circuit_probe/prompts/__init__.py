"""Prompts: reading what the user gave, drawing random repeats, and cutting batches."""
