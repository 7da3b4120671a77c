import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from sglang_gdn_cache.cpu.model import KINDS, build_adapter, build_model
from sglang_gdn_cache.cpu.tokenizer import FIRST_SPECIAL, WORD_IDS
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference

PROMPT = random.Random(0).choices(range(FIRST_SPECIAL), k=200)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_wrong_state_in_any_layer_still_shows_100_tokens_later(tmp_path, kind):
    model = Reference(build_model(tmp_path, kind)).model
    ids = torch.tensor([PROMPT])
    right = model(ids).logits[0, -1].log_softmax(-1)

    def error(zeroed_layer):
        cache = model(ids[:, :100], use_cache=True).past_key_values
        if zeroed_layer is not None:
            cache.layers[zeroed_layer].recurrent_states[0].zero_()
        logits = model(ids[:, 100:], past_key_values=cache).logits
        return (logits[0, -1].log_softmax(-1) - right).abs().max()

    assert error(None) < TOLERANCE / 10
    kinds = model.config.get_text_config().layer_types
    linear = [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]
    assert len(linear) >= 3
    assert min(map(error, linear)) > 10 * TOLERANCE


def test_every_build_gives_the_same_weights(model, tmp_path):
    torch.rand(1)
    first, second = (load_file(p / "model.safetensors") for p in (model, build_model(tmp_path)))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_vision_models_tokenizer_keeps_white_space(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(build_model(tmp_path, "qwen3_5_vl"))
    assert tokenizer.encode("a b\n") == list(b"a b\n")


def test_an_unknown_kind_is_refused_with_the_choices(tmp_path):
    with pytest.raises(ValueError, match="qwen3_next"):
        build_model(tmp_path, "llama")


def test_greedy_tokens_are_words(reference):
    assert set(reference.logprobs([1], PROMPT).argmax(-1).tolist()) <= set(WORD_IDS)


def test_an_adapter_changes_the_answer(model, reference, tmp_path):
    adapted = Reference(model, adapter=build_adapter(tmp_path))
    assert (adapted.logprobs(PROMPT, [1]) - reference.logprobs(PROMPT, [1])).abs().max() > 0.1


def test_the_reference_measures_the_error_of_a_reply(reference):
    right = reference.logprobs(PROMPT, [1])[0]
    best, second = right.topk(2).indices.tolist()

    def difference(logprob):
        meta = {
            "output_token_logprobs": [[float(right[best]), best, None]],
            "output_top_logprobs": [[[logprob, second, None]]],
        }
        return reference.difference(PROMPT, {"meta_info": meta})

    assert difference(float(right[second])) == 0
    assert difference(float(right[second]) + 0.5) == pytest.approx(0.5)
    assert difference(None) > 1e9
    assert reference.greedy_gap(PROMPT, {"output_ids": [best]}) == 0
    assert reference.greedy_gap(PROMPT, {"output_ids": [second]}) == right[best] - right[second]
