"""What makes a prediction: direct effects, the logit lens, path expansion and losses."""
