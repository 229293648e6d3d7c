"""Following the forward passes that a user's own script makes."""
