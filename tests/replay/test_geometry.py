import json
import pkgutil
from types import SimpleNamespace

import pytest

from sglang_gdn_cache.replay import ReplayError
from sglang_gdn_cache.replay.geometry import PRESETS, Geometry, load_geometry, load_model
from sglang_gdn_cache.replay.gpus import card_of, costs_of, memory_of

QWEN = {
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
}
KIMI = {
    "num_hidden_layers": 27,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "linear_attn_config": {
        "kda_layers": [layer for layer in range(1, 27) if layer % 4],
        "full_attn_layers": [*range(4, 27, 4), 27],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
FLASH_NEXT = QWEN | {
    "linear_num_value_heads": 48,
    "hidden_size": 2560,
    "hc_count": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_compress_ratio": 4,
}
NEMOTRON = {
    "hybrid_override_pattern": "ME" * 23 + "*" * 6,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}


def listed(mamba, attention):
    kinds = [mamba, "moe"] * 23 + [attention] * 6
    return {"hybrid_override_pattern": None, "layers_block_type": kinds}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "config", "preset"),
    [
        ("kimi_linear:KimiLinearConfig", KIMI | {"mamba_ssm_dtype": "bfloat16"}, "kimi-linear"),
        ("nemotron_h:NemotronHConfig", NEMOTRON, "nemotron-3-nano"),
    ],
)
def test_a_presets_state_weighs_what_sglang_gives_a_slot(name, config, preset, ranks, monkeypatch):
    monkeypatch.delenv("SGLANG_MAMBA_CONV_DTYPE", raising=False)
    config = pkgutil.resolve_name(f"sglang.srt.configs.{name}")(**config)
    configs = "sglang.srt.configs"
    monkeypatch.setattr(f"{configs}.kimi_linear.linear_attn_tp_size", lambda: ranks)
    parallel = SimpleNamespace(attn_tp_size=ranks)
    monkeypatch.setattr(f"{configs}.nemotron_h.get_parallel", lambda: parallel)
    slot = config.mamba2_cache_params.mamba_cache_per_req
    assert PRESETS[preset].geometry(ranks).state_bytes == ranks * slot


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        (QWEN, "qwen3-next-80b"),
        ({"text_config": QWEN | {"num_hidden_layers": 40}}, "qwen3.5-35b-a3b"),
        ({"text_config": FLASH_NEXT}, "qwen3.8-flash-next"),
        (KIMI, "kimi-linear"),
        (KIMI | {"mamba_ssm_dtype": "bfloat16"}, "kimi-linear"),
        (NEMOTRON, "nemotron-3-nano"),
        ({"llm_config": NEMOTRON}, "nemotron-3-nano"),
        (NEMOTRON | listed("mamba", "attention"), "nemotron-3-nano"),
        (NEMOTRON | listed("linear_attention", "full_attention"), "nemotron-3-nano"),
    ],
)
def test_a_config_or_its_folder_gives_the_presets_sizes(config, preset, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert load_model(str(tmp_path)) == PRESETS[preset]
    assert load_model(str(tmp_path / "config.json")) == PRESETS[preset]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"num_hidden_layers": 32}), "not a hybrid model"),
        (json.dumps(QWEN | {"linear_key_head_dim": -1}), "linear_key_head_dim must be a positive"),
        (json.dumps(QWEN | {"layer_types": 7}), "layer_types"),
        (json.dumps(NEMOTRON | {"layers_block_type": 7}), "layers_block_type"),
        (json.dumps(FLASH_NEXT | {"ple_layer_ids": 2}), "ple_layer_ids"),
        (json.dumps(FLASH_NEXT | {"ple_layer_ids": [[2]]}), "ple_layer_ids"),
        ("{", "line 1"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ReplayError, match=cause):
        load_geometry(str(tmp_path))


def test_every_rank_holds_the_embeddings_windows_and_the_index_keys_whole():
    model, window, keys = PRESETS["qwen3.8-flash-next"], 4 * 2560 * 9 * 2 + 2 * 8, 12 * 128 // 4
    one, two = model.geometry(1), model.geometry(2)
    assert two == Geometry(one.state_bytes + window, one.token_bytes + 2 * keys)
    assert model.geometry(index_dtype="fp8_e4m3").token_bytes == one.token_bytes - keys


def test_an_unknown_model_lists_the_presets():
    with pytest.raises(ReplayError, match="qwen3-next-80b"):
        load_geometry("llama")


@pytest.mark.parametrize("model", ["~no-such-user/model", "x" * 5000])
def test_a_path_that_cannot_be_resolved_is_named(model):
    with pytest.raises(ReplayError, match="cannot be resolved"):
        load_geometry(model)


@pytest.mark.parametrize(
    ("preset", "options", "state", "token"),
    [
        ("qwen3-next-80b", {"tp_size": 2}, 77_266_944, 24_576),
        ("qwen3-next-80b", {"tp_size": 4}, 77_266_944, 49_152),
        ("qwen3-next-80b", {"kv_dtype": "fp8_e4m3", "ssm_dtype": "bfloat16"}, 39_518_208, 12_288),
        ("qwen3.5-0.8b", {}, 19_537_920, 12_288),
        ("qwen3.5-27b", {"tp_size": 4}, 153_944_064, 65_536),
        ("qwen3.5-397b-a17b", {"tp_size": 8}, 192_061_440, 4 * 30_720),
        ("kimi-linear", {"tp_size": 2}, 43_417_600, 2 * 8_064),
    ],
)
def test_sizes_follow_the_parallelism_and_dtypes(preset, options, state, token):
    assert PRESETS[preset].geometry(**options) == Geometry(state, token)


def test_gpus_leave_what_the_weights_do_not_take():
    weights = PRESETS["qwen3-next-80b"].weight_bytes
    left = round(320 * 2**30 * 0.85) - weights
    assert memory_of(card_of("NVIDIA H100 80GB HBM3"), 4, weights) == left
    assert memory_of(card_of("A100-SXM4-40GB"), 8, weights) == left
    with pytest.raises(ReplayError, match="Raise --gpus"):
        memory_of(card_of("h100"), 2, weights)


def costs(preset, gpu, count):
    model = PRESETS[preset]
    return costs_of(card_of(gpu), count, model.work, model.weight_bytes, model.geometry(count))


def test_costs_follow_the_model_the_card_and_their_number():
    one = costs("qwen3.5-27b", "h100", 1)
    assert one.prefill_token == pytest.approx(2 * 27e9 / (989e12 / 2))
    assert one.decode_step == pytest.approx(64e-4 + 54e9 / (3350e9 * 0.7))
    assert costs("qwen3.5-27b", "h100", 2).prefill_token == pytest.approx(one.prefill_token / 2)
    assert costs("qwen3.5-27b", "h200", 1).decode_step < one.decode_step
    assert costs("qwen3.5-0.8b", "h100", 1).prefill_token < one.prefill_token / 30


def test_a_configs_sizes_give_about_the_parameters_in_the_models_name(tmp_path):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_experts": 512}
    sizes |= {"num_experts_per_tok": 10, "moe_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(QWEN | sizes))
    assert load_model(str(tmp_path)).work == pytest.approx(PRESETS["qwen3-next-80b"].work, rel=0.15)
