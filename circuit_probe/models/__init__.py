"""From a name or a live object to a model whose parts are known."""
