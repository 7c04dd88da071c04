"""Ways to learn more in the same time. Each is a callback or a swapped module, and none leaves a trace in an export."""
