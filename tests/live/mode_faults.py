"""A plugin like `faults`, which undoes what the cache does for one of SGLang's modes."""

import dataclasses
import functools
import os
from pathlib import Path

from tests.live.faults import SWITCH


def plant(fault, owner, name, faulty):
    """`faulty` is given the sound function, and then its arguments."""
    sound = getattr(owner, name)

    @functools.wraps(sound)
    def either(*args, **kwargs):
        is_on = Path(os.environ[SWITCH]).read_text() == fault
        return faulty(sound, *args, **kwargs) if is_on else sound(*args, **kwargs)

    setattr(owner, name, either)


def register():
    from sglang.srt.session.session_controller import Session

    from sglang_gdn_cache.core.manager import Manager
    from sglang_gdn_cache.cpu import replay_ring, state_copies
    from sglang_gdn_cache.engine.hooks import layers
    from sglang_gdn_cache.engine.scheduler.requests import Requests

    def as_if_current(finished, self, request, up_to, overran):
        finished(self, request, up_to)

    def early(steps):
        return steps - (steps > 0).long()

    def scatter_early(commit, caches, slots, accepted, snapshots, steps, *args, **kwargs):
        commit(caches, slots, accepted, snapshots, early(steps), *args, **kwargs)

    def fold_early(commit, mamba_steps_to_track, **kwargs):
        commit(mamba_steps_to_track=early(mamba_steps_to_track), **kwargs)

    def on_any_token(start_empty, self, steps_so_far):
        self.placement = dataclasses.replace(self.placement, page=1)
        start_empty(self, steps_so_far)

    def on_the_grid(start_empty, self, steps_so_far):
        self.placement = dataclasses.replace(self.placement, page=64, reply_interval=64)
        start_empty(self, steps_so_far)

    def with_reply(describe, self, req):
        request = describe(self, req)
        request.saves_reply = True
        return request

    plant("lagging slot promoted", Manager, "finished", as_if_current)
    plant("snapshot a token early", state_copies, "commit_drafts", scatter_early)
    plant("snapshot a token early", replay_ring, "commit", fold_early)
    plant("turn forgotten", Session, "finish_req", lambda _, self, req: self.abort_req())
    plant("saves off the grid", Manager, "_start_empty", on_any_token)
    plant("no shadow rows", layers, "_keeps_bits", lambda _: False)
    plant("replies saved", Manager, "_start_empty", on_the_grid)
    plant("replies saved", Requests, "_describe", with_reply)
