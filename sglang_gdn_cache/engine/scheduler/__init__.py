"""What runs in the scheduler: the cache, its ports and its metrics."""
