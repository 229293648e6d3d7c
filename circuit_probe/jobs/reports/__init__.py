"""Running the analyses that a report shows. The pages themselves are drawn in `viz/`."""
