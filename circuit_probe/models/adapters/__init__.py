"""How to call each kind of model, and what it says of itself. The trial run finds the rest."""
