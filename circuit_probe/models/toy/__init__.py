"""The attention-only hooked transformer."""
