"""From two sets of prompts, or two models: directions, steering, and what differs."""
