"""Finding a model's parts by a trial run: a forward pass on a few tokens, watched closely."""
