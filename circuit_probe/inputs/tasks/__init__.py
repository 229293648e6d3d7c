"""A behaviour written as pairs of prompts, and the built-in ones."""
