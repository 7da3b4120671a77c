"""What the cache announces to a router in the KV event stream."""
