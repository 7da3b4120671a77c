"""A plugin like `faults`, with which a release of memory loses the states, as it does on a GPU."""

from unittest import mock

from tests.live import faults
from tests.live.mode_faults import plant


def register():
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )

    updater = SchedulerWeightUpdaterManager
    release = updater.release_memory_occupation

    def release_and_lose(self, request):
        reply = release(self, request)
        for tensor in self.scheduler.tree_cache.states.restorer.tensors:
            tensor.fill_(3)
        return reply

    def without_a_flush(release, self, request):
        with mock.patch.object(self, "flush_cache"):
            return release(self, request)

    faults.register()
    updater.release_memory_occupation = release_and_lose
    plant("release without a flush", updater, "release_memory_occupation", without_a_flush)
