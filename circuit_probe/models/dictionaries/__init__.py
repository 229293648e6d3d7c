"""Dictionaries of features: sparse autoencoders and transcoders, from any library, in one form."""
