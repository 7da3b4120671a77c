"""Replays a trace through the production cache and through stock's, with no model."""


class ReplayError(ValueError):
    """The trace, the model or the memory size cannot be replayed; the message says why."""
