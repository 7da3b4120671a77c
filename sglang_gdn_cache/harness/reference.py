"""Judges a server's replies against a cache-free `transformers` forward over the same tokens.

    prompt = list(range(300))
    with Server("small-model", "--enable-gdn-cache") as server:
        server.generate(prompt)
        reply = server.generate([*prompt, 7])
    assert reply["meta_info"]["cached_tokens"] > 0
    assert Reference("small-model").difference([*prompt, 7], reply) < TOLERANCE

`greedy_gap` judges a reply without logprobs. --enable-mixed-chunk needs that, since SGLang never
mixes a batch that asks for them.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

# A correct fp32 server is within about 1e-5, and a wrong state is off by tenths.
TOLERANCE = 2e-3


class Reference:
    """Judges replies to `model`, with the LoRA `adapter` if one is given.

    A prompt with images has one `<|image_pad|>` for each, as it is sent to the server.
    """

    def __init__(
        self,
        model: str | Path,
        dtype: torch.dtype = torch.float32,
        adapter: str | Path | None = None,
    ) -> None:
        self._path = model
        # SGLang replaces the Auto classes' configs with its own in a process that imports it.
        config, _ = transformers.PreTrainedConfig.get_config_dict(model)
        model_class = getattr(transformers, config["architectures"][0])
        self.model = model_class.from_pretrained(model, dtype=dtype).eval()
        if adapter is not None:
            self._merge(Path(adapter))

    @torch.no_grad()
    def _merge(self, adapter: Path) -> None:
        config = json.loads((adapter / "adapter_config.json").read_text())
        factors = load_file(adapter / "adapter_model.safetensors")
        for name, a in factors.items():
            if ".lora_A." in name:
                target = name.removeprefix("base_model.model.").replace(".lora_A.", ".")
                change = factors[name.replace(".lora_A.", ".lora_B.")] @ a
                self.model.get_parameter(target).add_(change * config["lora_alpha"] / config["r"])

    def _inputs(self, ids: list[int], images: Sequence[Any]) -> dict[str, torch.Tensor]:
        if not images:
            return {"input_ids": torch.tensor([ids])}
        processor = transformers.AutoProcessor.from_pretrained(self._path).image_processor
        pixels = processor(list(images), return_tensors="pt")
        tokens = torch.tensor(ids)
        is_image = tokens == self.model.config.image_token_id
        repeats = torch.ones_like(tokens)
        repeats[is_image] = pixels["image_grid_thw"].prod(-1) // processor.merge_size**2
        return {
            "input_ids": tokens.repeat_interleave(repeats)[None],
            "mm_token_type_ids": is_image.int().repeat_interleave(repeats)[None],
            **pixels,
        }

    @torch.inference_mode()
    def logprobs(
        self, prompt: Sequence[int], output: Sequence[int], images: Sequence[Any] = ()
    ) -> torch.Tensor:
        """The distribution that each output token was drawn from: (outputs, vocabulary)."""
        if not output:
            raise ValueError("The reply has no tokens to judge.")
        inputs = self._inputs([*prompt, *output[:-1]], images)
        logits = self.model(**inputs, use_cache=False, logits_to_keep=len(output)).logits
        return logits[0].float().log_softmax(-1)

    def difference(
        self, prompt: Sequence[int], reply: Mapping[str, Any], images: Sequence[Any] = ()
    ) -> float:
        """The worst error among the output logprobs of a /generate reply, in nats."""
        meta = reply["meta_info"]
        if not meta.get("output_token_logprobs"):
            raise ValueError("The reply has no logprobs; judge it with `greedy_gap`.")
        chosen = meta["output_token_logprobs"]
        expected = self.logprobs(prompt, [token for _, token, *_ in chosen], images)
        entries = list(enumerate(chosen))
        for step, top in enumerate(meta.get("output_top_logprobs") or []):
            entries += [(step, entry) for entry in top or []]
        steps, tokens, served = zip(
            *((step, token, torch.nan if p is None else p) for step, (p, token, *_) in entries),
            strict=True,
        )
        errors = (expected[list(steps), list(tokens)] - torch.tensor(served)).abs()
        return float(errors.nan_to_num(torch.inf).max())

    def greedy_gap(
        self, prompt: Sequence[int], reply: Mapping[str, Any], images: Sequence[Any] = ()
    ) -> float:
        """How far the worst token of a greedy reply is below the best choice, in nats.

        It is zero for a right reply, and tiny where two tokens nearly tie.
        """
        output = reply["output_ids"]
        expected = self.logprobs(prompt, output, images)
        return float((expected.max(-1).values - expected[range(len(output)), output]).max())
