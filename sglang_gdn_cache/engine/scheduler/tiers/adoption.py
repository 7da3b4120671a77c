"""`--gdn-cache-adopt-store`: moves the files of an old store under this server's identity.

An old store was written before the identity could be trusted. Its `file` back end had an *old
identity*, which missed some differences, and its `fast_file` back end had none.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from sglang_gdn_cache.engine.scheduler.tiers.identity import Identity, bytes_of
from sglang_gdn_cache.engine.scheduler.tiers.sealed import (
    HEADER,
    STATE,
    SealedStore,
    header_of,
    page_of,
)

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4096
_THREADS = 8


def adopt(store: SealedStore, identity: Identity) -> None:
    """Move this rank's old files. All ranks must call this together. It is safe to interrupt."""
    prefix = store.old_prefix(lambda: _old_identity(identity))
    endings = "|".join(map(re.escape, store.suffixes))
    old = re.compile(rf"{prefix}([0-9a-f]+(?:\.\w+)?(?:{endings}))\.bin")
    names = [found[1] for found in map(old.fullmatch, store.folder.names()) if found]
    logger.info("GDN cache: adopting %d files in %s.", len(names), store.folder.path)

    def move(share: int) -> None:
        for name in names[share::_THREADS]:
            _move(store, prefix, name)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(move, range(_THREADS)))
    if store.has_old_files and not names:
        logger.warning(
            "GDN cache: none of the old files in %s is from these weights and settings, so none "
            "was adopted. Start with those of the server that wrote them.",
            store.folder.path,
        )


def _move(store: SealedStore, prefix: str, name: str) -> None:
    """Rewrite one file, since its checksum covers its name. A damaged one is only deleted."""
    old, new = prefix + name, f"{store.identity}-{name}"
    try:
        data = memoryview(store.path_of(old).read_bytes())
    except FileNotFoundError:  # Another replica has moved it.
        return
    if prefix:
        header, data = data[: HEADER.size], data[HEADER.size :]
    if not prefix or header == header_of(old, [data]):
        store.folder.write(store.path_of(new), [header_of(new, [data]), data])
        store._evictor.touch(new, str(store.path_of(new)))
    if name.startswith((page := page_of(name)) + STATE):
        store.discard(store.old_state_file(name))
        store.sign(page)
    store.discard(old)


def _old_identity(identity: Identity) -> str:
    facts = {
        "weights": identity.of_each_rank(_sum_of_blocks(identity.target.model.parameters())),
        "adapters": {
            each.lora_id: _digest_of_folder(Path(str(each.lora_path))) for each in identity.adapters
        },
        **identity.settings(),
    }
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def _sum_of_blocks(weights: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        data = bytes_of(weight)
        whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
        digest.update(repr((weight.dtype, *weight.shape)).encode())
        digest.update(data[whole:].cpu().numpy().data)
        if whole:
            sums = data[:whole].view(-1, _BLOCK_BYTES).view(torch.int64).sum(1)
            digest.update(sums.cpu().numpy().data)
    return digest.hexdigest()


def _digest_of_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.glob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
