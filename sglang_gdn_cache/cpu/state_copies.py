"""Stand-ins for the kernels that copy states between slots."""

from typing import Any

from torch import Tensor


def track_all_layers(
    conv: Tensor,
    ssm: Tensor,
    slots: Tensor,
    mask: Tensor,
    destinations: Tensor,
    batch_size: int,
    check_freed_slots: bool = False,
) -> None:
    """Snapshot the masked rows of a decode step. The pools are (layer, slot, ...)."""
    for row, tracked in enumerate(mask[:batch_size].tolist()):
        if not tracked:
            continue
        source, destination = int(slots[row]), int(destinations[row])
        if min(source, destination) < 0:
            if check_freed_slots:
                continue
            raise IndexError(f"Snapshot from slot {source} to {destination} is out of bounds.")
        conv[:, destination] = conv[:, source]
        ssm[:, destination] = ssm[:, source]


def track_one_layer(
    conv: Tensor,
    ssm: Tensor,
    slots: Tensor,
    mask: Tensor,
    destinations: Tensor,
    batch_size: int,
    check_freed_slots: bool = False,
) -> None:
    track_all_layers(
        conv[None], ssm[None], slots, mask, destinations, batch_size, check_freed_slots
    )


def commit_drafts(
    caches: Any,
    slots: Tensor,
    accepted_steps: Tensor,
    snapshot_slots: Tensor | None,
    snapshot_steps: Tensor | None,
    src_indices_raw: Tensor | None = None,
    skip_ssm: bool = False,
) -> None:
    """Copy the states after accepted drafts out of scratch. A negative step or slot is skipped."""
    pools = list(zip(caches.conv, caches.intermediate_conv_window, strict=True))
    if not skip_ssm:
        pools.append((caches.temporal, caches.intermediate_ssm))
    for destinations, steps in ((slots, accepted_steps), (snapshot_slots, snapshot_steps)):
        if destinations is None or steps is None:
            continue
        for row, (slot, step) in enumerate(zip(destinations.tolist(), steps.tolist(), strict=True)):
            if min(slot, step) >= 0:
                source = row if src_indices_raw is None else int(src_indices_raw[row])
                for pool, scratch in pools:
                    pool[:, slot] = scratch[:, source, step]
