"""Long work that writes files: sweeps, training runs and reports."""
