"""Each kind of model: how to call it, what its anatomy is, and how to reach inside it."""
