"""Which of SGLang's modes the cache supports."""

from typing import Any


def refuse_flags(server_args: Any) -> None:
    """Refuse what the operator's own flags show, before SGLang reads the model."""


def refuse_model(server_args: Any) -> None:
    """Refuse a model that the cache cannot serve."""


def check_resolved(server_args: Any) -> None:
    """Refuse, or warn of, what SGLang's resolved settings show."""
