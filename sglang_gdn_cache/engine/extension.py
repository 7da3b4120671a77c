"""What a patched SGLang asks of the back end outside its cache. A stock one cannot import this.

The launcher loads it whether or not the cache is on, so the heavy imports wait.
"""

import argparse
from collections.abc import Sequence

from sglang.srt.mem_cache.extension import RadixCacheExtension

from sglang_gdn_cache.engine.frontend import hints
from sglang_gdn_cache.engine.launch import flags


class GdnExtension(RadixCacheExtension):
    exact_state_snapshots = True

    def add_cli_args(self, parser: argparse.ArgumentParser) -> None:
        flags.add_options(parser, with_enable_flag=False)

    def read_cli_args(self, args: argparse.Namespace) -> None:
        flags.read_options(args)

    def state_slots_per_request(self) -> int:
        from sglang_gdn_cache.engine.launch.sizing import slots_per_request

        return slots_per_request()

    def validate_request(self, obj: object, input_ids: Sequence[int] | None) -> None:
        hints.check_request(obj, input_ids)
