"""Questions that are answered by running a model."""
