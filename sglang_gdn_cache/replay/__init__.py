"""Replays a trace through the production cache and through stock's, with no model.

Matching, admission, chunking, checkpoint placement, slots, eviction and the host tier's controller
are the classes that a server runs, at full token counts. The replay supplies the clock and the
order of steps, and takes these short cuts:

- Decoding jumps to the next depth at which a contestant may save, or to the request's end.
- Prefill chunks that can publish nothing are taken as one.
- Pages are counted, not listed. In unified memory, a demand fits if its bytes do.
- Under `lpm`, requests far back in the queue are matched again on every 32nd pass only.
"""

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."


class ReplayError(ValueError):
    """The trace, the model or the memory size cannot be replayed; the message says why."""
