"""How long a step takes in a closed-loop replay."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from sglang_gdn_cache.replay import ReplayError

FORMAT = 1
_MAX_FILE_BYTES = 1 << 16
_MAX_SECONDS = 3600


@dataclass(frozen=True)
class Costs:
    """Seconds for each unit. By default a cold prompt of 88,000 tokens takes 2.8 s."""

    prefill_step: float = 0.0
    prefill_token: float = 25e-6
    prefill_pair: float = 1.65e-10
    """A token that attends to one before it."""
    decode_step: float = 0.015
    decode_request: float = 0.0
    decode_context_token: float = 0.0
    transfer_byte: float = 1 / 25e9

    def prefill(self, rows: Sequence[tuple[int, int]], steps: int = 1) -> float:
        """Each row is the tokens that it starts from, and those that it computes."""
        tokens = sum(new for _, new in rows)
        pairs = sum(new * (start + new / 2) for start, new in rows)
        return steps * self.prefill_step + tokens * self.prefill_token + pairs * self.prefill_pair

    def decode(self, requests: int, context_tokens: int) -> float:
        batch = requests * self.decode_request + context_tokens * self.decode_context_token
        return self.decode_step + batch

    def to_json(self) -> dict[str, float]:
        return {"format": FORMAT} | asdict(self)


def load_costs(path: Path) -> Costs:
    """Read what `fit` wrote. A field that is left out keeps its default."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 10} KiB, so not a file of costs")
        return _parse(json.loads(data))
    except OSError as error:
        raise ReplayError(f"--costs {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ReplayError(f"--costs {path}: {error}") from error


def _parse(given: object) -> Costs:
    if not isinstance(given, dict) or given.pop("format", None) not in (FORMAT, str(FORMAT)):
        raise ValueError(f'it must be a JSON object with "format": {FORMAT}, as `fit` writes')
    names = [field.name for field in fields(Costs)]
    seconds = {}
    for name, value in given.items():
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        if type(value) not in (int, float) or not 0 <= value <= _MAX_SECONDS:
            raise ValueError(f"{name} must be a number of seconds up to {_MAX_SECONDS}: {value!r}")
        seconds[name] = float(value)
    return Costs(**seconds)
