"""How each kind of model is called, and what it says of itself. All else comes from the probe."""
