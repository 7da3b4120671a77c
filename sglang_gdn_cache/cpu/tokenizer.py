"""The small models' tokenizer: one token per character, so that text round-trips.

Ids below 128 are ASCII, and those up to 255 spell other characters byte by byte. Ideographs
fill the ids up to `FIRST_SPECIAL`.
"""

from importlib.resources import files

from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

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

_PIECES = [chr(i) for i in range(128)] + [f"<0x{i:02X}>" for i in range(128, 256)] + ["\ufffd"]
_PIECES += [chr(0x4E00 + i) for i in range(FIRST_SPECIAL - len(_PIECES))]

# The tokens that survive decoding, a template's trimming and encoding, in any order.
WORD_IDS = [i for i, piece in enumerate(_PIECES) if piece.isalnum()]


def build_tokenizer() -> PreTrainedTokenizerFast:
    vocab = {piece: i for i, piece in enumerate(_PIECES)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(_CONTROL))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    unused = range(tokenizer.get_vocab_size(), VOCAB_SIZE)
    tokenizer.add_special_tokens([f"<|unused_{i}|>" for i in unused])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        model_max_length=CONTEXT,
        chat_template=(files(__package__) / "chat_template.jinja").read_text(),
    )
