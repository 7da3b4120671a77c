"""What the cache adds to requests and replies."""
