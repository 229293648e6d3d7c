"""The only code that knows what kind of model it is given."""
