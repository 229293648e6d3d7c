"""Finding a model's parts by running it, and checking what was found."""
