"""Moving activations between the clean and the corrupt run of a pair."""
