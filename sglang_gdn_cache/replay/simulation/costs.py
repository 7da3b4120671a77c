"""How long a step takes in a closed-loop replay."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.traces.objects import read_object

FORMAT = 1
_MAX_SECONDS = 3600


@dataclass(frozen=True)
class Costs:
    """The seconds that each unit of work takes. By default, 88,000 cold tokens take 2.8 s."""

    prefill_step: float = 0.0
    prefill_token: float = 25e-6
    prefill_pair: float = 1.65e-10
    """The cost of one token attending to one earlier token."""
    decode_step: float = 0.015
    decode_request: float = 0.0
    decode_context_token: float = 0.0
    transfer_byte: float = 1 / 25e9

    def prefill(self, rows: Sequence[tuple[int, int]], steps: int = 1) -> float:
        """Return the seconds of a prefill whose rows are (cached tokens, computed tokens)."""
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
        return _parse(read_object(path))
    except OSError as error:
        raise ReplayError(f"--costs {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReplayError(f"--costs {path}: {error}") from error


def _parse(given: dict[str, object]) -> Costs:
    if given.pop("format", None) not in (FORMAT, str(FORMAT)):
        raise ValueError(f'it must have "format": {FORMAT}, as `fit` writes')
    names = [field.name for field in fields(Costs)]
    seconds = {}
    for name, value in given.items():
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        seconds[name] = _seconds(name, value)
    return Costs(**seconds)


def _seconds(name: str, value: object) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(str(value))) <= _MAX_SECONDS:
            return seconds
    raise ValueError(f"{name} must be a number of seconds up to {_MAX_SECONDS}: {value!r}")
