"""The small models' tokenizer: one token per character, so that text round-trips.

It is Qwen3.5's byte-level class, which `transformers` insists on for some of the models.
Ids below 256 are bytes, and two-byte letters fill the ids up to `FIRST_SPECIAL`.
"""

import unicodedata
from importlib.resources import files

from tokenizers import AddedToken
from transformers import Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCAB_SIZE = 1024
FIRST_SPECIAL = 1000
CONTEXT = 65536

_CONTROL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
# As in Qwen's tokenizer, these stay in decoded text.
_TAGS = (
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
)
SPECIAL_IDS = {token: FIRST_SPECIAL + i for i, token in enumerate(_CONTROL + _TAGS)}

_LETTERS = [
    c for c in map(chr, range(0x100, 0x530)) if c.isalpha() and unicodedata.is_normalized("NFC", c)
]
_PIECES = [bytes([i]) for i in range(256)] + [c.encode() for c in ["\ufffd", *_LETTERS]]
del _PIECES[FIRST_SPECIAL:]

# The tokens that survive decoding, a template's trimming and encoding, in any order.
WORD_IDS = [i for i, piece in enumerate(_PIECES) if piece.decode(errors="replace").isalnum()]


def build_tokenizer() -> Qwen3_5Tokenizer:
    alphabet = bytes_to_unicode()
    pieces = ["".join(alphabet[byte] for byte in piece) for piece in _PIECES]
    # A character of three bytes is merged by way of a token for its first two.
    pieces += [piece[:2] for piece in pieces if len(piece) == 3]
    merges = [(piece[:-1], piece[-1]) for piece in pieces if len(piece) > 1]
    pieces[FIRST_SPECIAL:FIRST_SPECIAL] = SPECIAL_IDS
    unused = [f"<|unused_{i}|>" for i in range(len(pieces), VOCAB_SIZE)]
    tokenizer = Qwen3_5Tokenizer(
        vocab={piece: i for i, piece in enumerate(pieces + unused)},
        merges=merges,
        eos_token="<|im_end|>",
        model_max_length=CONTEXT,
        chat_template=(files(__package__) / "chat_template.jinja").read_text(),
    )
    tokenizer.add_tokens([*_CONTROL, *unused], special_tokens=True)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    return tokenizer
