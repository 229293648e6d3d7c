"""The user's own changes to a model: ablation and edits."""
