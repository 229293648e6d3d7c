"""From a name, a file or a live model to something that can be analysed."""
