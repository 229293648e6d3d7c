"""What makes a prediction: attribution, the lens and path expansion."""
