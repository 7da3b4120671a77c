"""Stand-ins for the kernels that copy states between slots."""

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
