"""What a miss costs: during its prefill, every running request holds memory and stands still."""

# Each request weighs this much more than the one before.
_FADE = 1 - 1 / 128
_MOST_BUSY = 0.9


class Stalls:
    def __init__(self) -> None:
        self._prefills = 0
        self._last: float | None = None
        self._seconds = self._busy_seconds = self._tokens = 0.0

    @property
    def token_seconds(self) -> float:
        return self._busy_seconds / self._tokens if self._tokens else 0.0

    def worth(self, running_tokens: int) -> float:
        """How many seconds a token's room may stand idle, to spare that token's prefill.

        The prefill idles all running tokens for `token_seconds`. They then stay for longer, and
        so sit through more prefills: hence the division.
        """
        if not self._seconds:
            return 0.0
        busy = min(self._busy_seconds / self._seconds, _MOST_BUSY)
        return self.token_seconds * running_tokens / (1 - busy)

    def begin(self, now: float) -> None:
        self._advance(now)
        self._prefills += 1

    def end(self, now: float, tokens: int) -> None:
        self._advance(now)
        self._prefills -= 1
        self._seconds *= _FADE
        self._busy_seconds *= _FADE
        self._tokens = self._tokens * _FADE + tokens

    def _advance(self, now: float) -> None:
        passed = 0.0 if self._last is None else now - self._last
        self._last = now
        self._seconds += passed
        self._busy_seconds += passed * bool(self._prefills)
