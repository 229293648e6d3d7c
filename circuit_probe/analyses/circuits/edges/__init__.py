"""A model as a graph of edges, and running it with only some of them."""
