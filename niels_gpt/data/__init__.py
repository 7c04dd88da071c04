"""From sources to token caches, and from caches to batches."""
