"""Turns the replays' results into tables, a plot and a verdict."""
