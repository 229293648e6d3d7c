"""Circuits and explanations as boxes and arrows."""
