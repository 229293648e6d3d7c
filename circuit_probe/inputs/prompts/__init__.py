"""Text, token ids, batches and random repeats."""
