"""Speed and memory, as ratios from one run. See docs/performance.md for the method."""
