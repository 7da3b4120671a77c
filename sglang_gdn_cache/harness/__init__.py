"""Launching servers, loading them and judging their answers."""
