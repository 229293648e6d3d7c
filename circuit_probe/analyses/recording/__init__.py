"""Handing over activations: in memory, or streamed to a folder."""
