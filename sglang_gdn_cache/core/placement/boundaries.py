"""The boundaries that a prompt shows, each named by its kind and its count from the end."""

from msgspec import Struct

Anchor = tuple[str | int, int]
"""A kind of boundary, and how many of that kind follow it. A special token's kind is its id."""

END, SYSTEM, QUERY, MESSAGE = ("end", 0), ("system", 0), ("query", 0), ("message", 0)
BEGUN_REPLY, LAST_PART, MEDIA, SCORED = ("begun", 0), ("part", 0), ("media", 0), ("scored", 0)

_LONGEST_HEADER = 64


class Boundaries(Struct, frozen=True, gc=False):
    """Depths in one prompt."""

    system_end: int | None = None
    last_message: int | None = None
    reply_start: int | None = None
    """The start of the generation prompt, or of a reply that the model is to go on with."""
    reply_header: int = 0
    """How many tokens of the generation prompt the next turn will render as they are."""
    query_end: int | None = None
    """In a tool loop, where the next query will make the template rewrite the prompt."""
    parts: tuple[int, ...] = ()
    """Where the last content parts of the last message start, the last first."""
    media_end: int | None = None
    """The end of the last image, video or sound."""
    scored_from: int | None = None
    """Where the prompt's logprobs start. Nothing past that can be reused."""
    specials: bytes = b""
    """The depth and the id of each of the latest special tokens, the last first, as int32."""

    def special_depths(self) -> list[int]:
        return memoryview(self.specials).cast("i")[::2].tolist()

    def header_end(self, length: int) -> int | None:
        """Where the next turn parts from the generation prompt, if the prompt ends with one."""
        if self.reply_start is None or length - self.reply_start >= _LONGEST_HEADER:
            return None
        return self.reply_start + self.reply_header

    def named(self, length: int) -> dict[Anchor, int]:
        """The depth of each boundary that is no special token, in a prompt of `length` tokens."""
        found: dict[Anchor, int | None] = {
            END: length,
            SYSTEM: self.system_end,
            QUERY: self.query_end,
            MESSAGE: self.last_message,
            MEDIA: self.media_end,
            SCORED: self.scored_from,
        }
        if self.reply_start is not None and self.header_end(length) is None:
            found[BEGUN_REPLY] = self.reply_start + self.reply_header
        for count, depth in enumerate(self.parts):
            found[LAST_PART[0], count] = depth
        return {anchor: depth for anchor, depth in found.items() if depth is not None}

    def listed(self, length: int) -> dict[Anchor, int]:
        """The depth of every boundary."""
        found, specials = self.named(length), memoryview(self.specials).cast("i")
        counts = dict.fromkeys(specials[1::2], 0)
        for depth, token in zip(specials[::2], specials[1::2], strict=True):
            found[token, counts[token]] = depth
            counts[token] += 1
        return found
