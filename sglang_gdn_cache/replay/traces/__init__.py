"""Reads recorded traffic, in each supported format, into a `Trace`."""
