"""A plugin like `faults`, which leaves one part of a Qwen4's state out of one kind of copy."""

from tests.live.mode_faults import plant

PARTS = ("conv windows", "matrices", "first PLE window", "second PLE window", "n-gram")
"""In the order of a `Restorer`'s tensors."""


def hide_the_windows():
    """A plugin. It makes the parts that follow the matrices unknown, as a later model's are."""
    import dataclasses

    from sglang_gdn_cache.engine.scheduler.slot_parts import SlotParts

    sound = SlotParts.of
    SlotParts.of = lambda state: dataclasses.replace(sound(state), windows=[])


def register():
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
    from sglang.srt.mem_cache.pool_host.qsa import QSAIndexerPoolHost

    from sglang_gdn_cache.engine.hooks import embeddings
    from sglang_gdn_cache.kernels import CLEAR, Restorer

    tensors, build = [], Restorer.__init__

    def remember_tensors(self, parts, reset):
        tensors.extend(parts)
        build(self, parts, reset)

    def plant_part(i, name):
        def restore(sound, self, sources, destinations):
            hits = destinations[sources != CLEAR]
            before = tensors[i][:, hits]
            sound(self, sources, destinations)
            tensors[i][:, hits] = before

        def snapshot(sound, table, live, inputs, windows):
            if windows.data_ptr() != tensors[i].data_ptr():
                sound(table, live, inputs, windows)

        # These two write zeros, since a place that is used again may still hold the right bytes.
        def load(sound, self, pool, host_indices, device_indices, *args, **kwargs):
            sound(self, pool, host_indices, device_indices, *args, **kwargs)
            tensors[i][:, device_indices] = 0

        def fetch(sound, self, index, page):
            sound(self, index, page)
            [*self.conv_buffer, self.temporal_buffer, *self.slot_state_buffers][i][index] = 0

        plant(f"restore without {name}", Restorer, "__call__", restore)
        plant(f"snapshot without {name}", embeddings, "take_windows", snapshot)
        plant(f"load without {name}", MambaPoolHost, "load_to_device_per_layer", load)
        plant(f"fetch without {name}", MambaPoolHost, "set_from_flat_data_page", fetch)

    def clear_to_zeros(sound, self, sources, destinations):
        sound(self, sources, destinations)
        if len(destinations) and destinations.all():
            tensors[-1][:, destinations[sources == CLEAR]] = 0

    def load_no_keys(sound, self, pool, host_indices, device_indices, layer, *args, **kwargs):
        sound(self, pool, host_indices, device_indices, layer, *args, **kwargs)
        self.device_buffers[layer][self._to_page_indices(device_indices)] = 0

    def fetch_no_keys(sound, self, index, page):
        sound(self, index, page.zero_())

    Restorer.__init__ = remember_tensors
    for i, name in enumerate(PARTS):
        plant_part(i, name)
    plant("cold n-gram of zeros", Restorer, "__call__", clear_to_zeros)
    plant("load without index keys", QSAIndexerPoolHost, "load_to_device_per_layer", load_no_keys)
    plant("fetch without index keys", QSAIndexerPoolHost, "set_from_flat_data_page", fetch_no_keys)
