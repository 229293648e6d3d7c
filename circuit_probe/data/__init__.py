"""Prompts, repeats, tasks, tokens and heads: what analyses are given."""
