"""What the benchmarks share: timing, the other libraries, and prompts."""
