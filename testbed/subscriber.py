"""What a router can know of a server from its KV events alone, read as docs/fleet.md says."""

import random
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zmq
from sglang.srt.disaggregation.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

Ask = Callable[[list[int], str | None], list[int]]
"""From a prompt and its salt, the reply."""

_TIERS = {"GPU": "device", "CPU_PINNED": "host"}
_ANSWER_MS = 60_000
_LONGEST = 900


class Subscriber:
    def __init__(self, page: int = 1) -> None:
        self._page = page
        self._hashes: dict[tuple, int] = {}
        self.blocks: set[tuple[int, str]] = set()
        self.checkpoints: set[tuple[int, str]] = set()
        self.events: list = []
        self._batches = 0

    def read(self, payload: bytes) -> None:
        self._batches += 1
        for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
            self.events.append(event)
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
                self.checkpoints.clear()
            elif event.ownership == "gdn-cache":
                medium = event.medium.removeprefix("STATE_")
                _update(self.checkpoints, event, {(~each, medium) for each in event.block_hashes})
            else:
                _update(self.blocks, event, {(each, event.medium) for each in event.block_hashes})
                if isinstance(event, BlockStored):
                    self._learn(event)

    def catch_up(self, replay_endpoint: str) -> None:
        """Read all that the server has queued. Its publisher sends a batch between two answers."""
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.rcvtimeo, socket.linger = _ANSWER_MS, 0
            socket.connect(replay_endpoint)
            empty_answers = 0
            while empty_answers < 2:
                socket.send_multipart([b"", self._batches.to_bytes(8, "big")])
                empty_answers += 1
                while payload := socket.recv_multipart()[-1]:
                    self.read(payload)
                    empty_answers = 0

    def restored(self, prompt: Sequence[int], salt: str | None = None) -> tuple[int, str | None]:
        """The `restored` and `tier` that a request will report."""
        found = 0, None
        for depth, block in self._path(prompt[:-1], salt):
            for medium, tier in _TIERS.items():
                if (block, medium) in self.checkpoints:
                    found = depth, tier
        return found

    def overlap(self, prompt: Sequence[int], salt: str | None = None) -> int:
        """What a router that knows nothing of checkpoints expects."""
        return max((depth for depth, _ in self._path(prompt[:-1], salt)), default=0)

    def blocks_to_checkpoints(self) -> set[tuple[int, str]]:
        parents = {block: parent for (parent, *_), block in self._hashes.items()}
        found = set()
        for block, medium in self.checkpoints:
            while block is not None and (block, medium) not in found:
                found.add((block, medium))
                block = parents[block]
        return found

    def _learn(self, event: BlockStored) -> None:
        parent = event.parent_block_hash
        for index, block in enumerate(event.block_hashes):
            tokens = event.token_ids[index * self._page : (index + 1) * self._page]
            self._hashes[parent, event.cache_salt, tuple(tokens)] = block
            parent = block

    def _path(self, tokens: Sequence[int], salt: str | None) -> Iterator[tuple[int, int]]:
        block = None
        for end in range(self._page, len(tokens) + 1, self._page):
            block = self._hashes.get((block, salt, tuple(tokens[end - self._page : end])))
            if not any((block, medium) in self.blocks for medium in _TIERS):
                return
            yield end, block


def _update(held: set, event: object, named: set) -> None:
    if isinstance(event, BlockStored):
        held |= named
    else:
        held -= named


def mixed_traffic(ask: Ask, count: int, seed: int = 0) -> None:
    """New chats, next turns, repeats and forks, under three salts."""
    rng, chats = random.Random(seed), []

    def text(most: int) -> list[int]:
        return rng.choices(range(2, 1000), k=rng.randint(most // 4, most))

    system = text(200)
    for _ in range(count):
        prompt, reply, salt = rng.choice(chats or [(system, [], None)])
        prompt, salt = rng.choice(
            [
                (system + text(600), None),
                (system + text(600), rng.choice("ab")),
                (prompt + reply + text(80), salt),
                (prompt + reply + text(80), salt),
                (prompt, salt),
                (prompt, "b"),
                (prompt[: rng.randrange(len(prompt))] + text(200), salt),
            ]
        )
        chats.append((prompt[:_LONGEST], ask(prompt[:_LONGEST], salt), salt))
