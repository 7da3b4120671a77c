"""Which replays to run: the contestants, their settings and the memory sizes."""
