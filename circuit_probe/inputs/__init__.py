"""What a user brings: files, prompts and tasks."""
