"""The few neurons, or features of a dictionary, that carry a task."""
