"""The judge: a cache-free `transformers` forward over the same tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

# A correct fp32 server is within about 1e-5, and a wrong state is off by tenths.
TOLERANCE = 2e-3


class Reference:
    def __init__(self, model: str | Path, dtype: torch.dtype = torch.float32) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()

    @torch.inference_mode()
    def logprobs(self, prompt: Sequence[int], output: Sequence[int]) -> torch.Tensor:
        """The distribution that each output token was drawn from: (outputs, vocabulary)."""
        if not output:
            raise ValueError("The reply has no tokens to judge.")
        ids = torch.tensor([[*prompt, *output[:-1]]])
        logits = self.model(ids, use_cache=False, logits_to_keep=len(output)).logits
        return logits[0].float().log_softmax(-1)

    def difference(self, prompt: Sequence[int], reply: Mapping[str, Any]) -> float:
        """The worst error among the output logprobs of a /generate reply, in nats."""
        meta = reply["meta_info"]
        if not meta.get("output_token_logprobs"):
            raise ValueError("The reply has no logprobs; judge it with `greedy_gap`.")
        chosen = meta["output_token_logprobs"]
        expected = self.logprobs(prompt, [token for _, token, *_ in chosen])
        entries = list(enumerate(chosen))
        for step, top in enumerate(meta.get("output_top_logprobs") or []):
            entries += [(step, entry) for entry in top or []]
        steps, tokens, served = zip(
            *((step, token, torch.nan if p is None else p) for step, (p, token, *_) in entries),
            strict=True,
        )
        errors = (expected[list(steps), list(tokens)] - torch.tensor(served)).abs()
        return float(errors.nan_to_num(torch.inf).max())

    def greedy_gap(self, prompt: Sequence[int], reply: Mapping[str, Any]) -> float:
        """How far the worst token of a greedy reply is below the best choice, in nats.

        It is zero for a right reply, and tiny where two tokens nearly tie.
        """
        output = reply["output_ids"]
        expected = self.logprobs(prompt, output)
        return float((expected.max(-1).values - expected[range(len(output)), output]).max())
