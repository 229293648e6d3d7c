"""Our own forward passes, with hooks and edits."""
