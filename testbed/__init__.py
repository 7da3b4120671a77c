"""Loads, probes and a model-less scheduler for tests and benchmarks. Not in the wheel."""
