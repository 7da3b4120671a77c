"""Replays a trace through the production cache and through stock's, with no model."""

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."


class ReplayError(ValueError):
    """The trace, the model or the memory size cannot be replayed; the message says why."""
