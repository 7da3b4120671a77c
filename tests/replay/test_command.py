import argparse
import json

import pytest

from sglang_gdn_cache.cli import replay
from sglang_gdn_cache.replay.output.curve import Point, throughput_at


@pytest.fixture
def command(capsys, chat_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def command(*arguments, trace=chat_file):
        parser = argparse.ArgumentParser()
        replay.add_arguments(parser)
        arguments = [str(trace), "--model", "qwen3-next-80b", "--jobs", "1", *arguments]
        return replay.run(parser.parse_args(arguments)), *capsys.readouterr()

    return command


def test_json_has_each_hit_rate_and_accounts_for_every_prefilled_token(command):
    status, out, _ = command("--memory", "5GB", "--json")
    found = json.loads(out)
    rates = found["hit_rate"]
    assert status == 0
    assert 0 < rates["stock"] < rates["stock_tuned"] < rates["ceiling"]
    assert rates["stock"] < rates["gdn"] < rates["ceiling"]
    assert sum(found["lost_tokens"]["gdn"].values()) == found["prefilled_tokens"]["gdn"]
    assert found["lost_tokens"]["gdn"]["evicted"] > 0


def test_several_sizes_give_tables_flags_and_a_plot(command, tmp_path):
    _, out, _ = command("--memory", "4GB,8GB", "--contestants", "gdn")
    assert "median / 90th percentile" in out
    assert "Recommended flags: --enable-gdn-cache\n" in out
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")


def test_sparse_attention_has_pages_of_64_whatever_is_asked(command):
    arguments = "--model", "qwen3.8-flash-next", "--memory", "8GB", "--contestants", "gdn", "--json"
    default, paged = (json.loads(command(*arguments, "--page-size", n)[1]) for n in ("1", "64"))
    assert default["prefilled_tokens"] == paged["prefilled_tokens"]
    narrow = json.loads(command(*arguments, "--qsa-indexer-dtype", "fp8_e4m3")[1])
    assert (default["kv_bytes_per_token"], narrow["kv_bytes_per_token"]) == (25_344, 24_960)


def test_tuning_names_the_best_of_stocks_settings(command, tmp_path):
    # Only checkpoint level 3 keeps the prompt's checkpoint once a reply has left a later one.
    line = {"input_length": 1000, "output_length": 300, "hash_ids": [1, 2]}
    trace = tmp_path / "regenerate.jsonl"
    trace.write_text("\n".join(json.dumps(line | {"timestamp": t}) for t in (0, 60_000)))
    _, out, _ = command("--memory", "20GB", "--tune", "--json", trace=trace)
    found = json.loads(out)
    assert "--hybrid-cache-checkpoints-level 3" in found["flags"]["stock_tuned"]
    assert found["hit_rate"]["stock_tuned"] > found["hit_rate"]["stock"]


def test_a_closed_loop_reports_throughput_and_waits_and_adds_the_capped_rival(command):
    arguments = "--gpu", "h100", "--gpus", "4", "--agents", "3", "--seconds", "60", "--json"
    found = json.loads(command(*arguments)[1])
    names = ["gdn", "stock", "stock_tuned", "stock_capped"]
    assert list(found["prompt_tokens_per_second"]) == list(found["ttft_ms"]) == names
    assert list(found["ttft_ms"]["gdn"]) == ["median", "p90", "p99", "max"]
    assert (found["memory_bytes"], found["kv_bytes_per_token"]) == (132_057_776_128, 49_152)
    assert found["flags"]["stock_capped"].endswith("--schedule-policy lpm --tp-size 4")
    assert found["costs"]["prefill_token"] == pytest.approx(2 * 3e9 / 989e12)


def test_a_target_gives_the_agents_that_fit_and_their_flags(command):
    arguments = "--memory", "2GB", "--ttft", "1", "--seconds", "40", "--max-pause", "1"
    _, out, _ = command(*arguments, "--contestants", "gdn")
    assert "Agents that fit" in out
    assert "Recommended flags: --enable-gdn-cache" in out


def test_agents_with_a_target_give_the_gpus_that_they_need(command):
    arguments = "--memory", "1GB", "--gpus", "2", "--seconds", "40", "--max-pause", "1", "--json"
    found = json.loads(
        command(*arguments, "--ttft", "1", "--agents", "5000", "--contestants", "gdn")[1]
    )
    assert 1 <= (fit := found["agents_that_fit"]["gdn"]) < 10
    assert found["gpus_needed"] == {"gdn": 2 * -(-5000 // fit)}


def test_with_dropped_replies_stocks_best_keeps_the_prompts_checkpoint(command):
    found = json.loads(command("--memory", "40GB", "--drop-replies", "--json")[1])
    assert "--hybrid-cache-checkpoints-level 3" in found["flags"]["stock_tuned"]
    assert found["hit_rate"]["stock_tuned"] > 0.95 * found["hit_rate"]["ceiling"]


def test_agentx_gives_a_curve_under_its_recipe_with_our_bound_on_holds(command, tmp_path):
    arguments = "--agentx", "--agents", "2", "6", "--memory", "3GB", "--host-memory", "4GB"
    arguments += "--seconds", "40", "--gdn-cache-max-hold-seconds", "7", "--json"
    few, many = json.loads(command(*arguments)[1])["sizes"]
    assert (few["agents"], many["agents"]) == (2, 6)
    ours, best = many["flags"]["gdn"], many["flags"]["stock_capped"]
    assert "--gdn-cache-max-hold-seconds 7" in ours and "--max-running-requests 12" in ours
    assert "NEXTN" in best and "unified" not in ours + best
    rates = [each["agentx"]["gdn"]["tokens_per_second_per_gpu"] for each in (few, many)]
    assert 0 < rates[0] < rates[1] and many["gdn_over"].keys() == {"stock", "stock_best"}
    assert (tmp_path / "replay.png").exists()


def test_a_rivals_curve_is_read_at_equal_interactivity():
    points = [Point(60, 10), Point(20, 50), Point(15, 30), Point(10, 55)]
    assert [throughput_at(points, at) for at in (61, 60, 40, 15, 1)] == [None, 10, 30, 52.5, 55]


def test_the_card_and_the_model_set_an_open_loops_times(command):
    def first_token(*arguments):
        found = command("--memory", "40GB", "--contestants", "gdn", "--json", *arguments)[1]
        return json.loads(found)["ttft_ms"]["gdn"]["median"]

    assert first_token("--gpu", "l40s") > 2 * first_token("--gpu", "h200")
    assert first_token("--gpu", "l40s", "--prefill-ms", "200") == first_token() == 200


def test_times_in_seconds_are_named_and_get_no_recommendation(command, chat_lines, tmp_path):
    records = [json.loads(line) for line in chat_lines]
    lines = [json.dumps(r | {"timestamp": r["timestamp"] / 1000}) for r in records]
    (trace := tmp_path / "seconds.jsonl").write_text("\n".join(lines))
    arguments = "--memory", "20GB", "--contestants", "stock"
    _, out, _ = command(*arguments, trace=trace)
    assert "--time-unit s" in out and "Recommended" not in out and "chat markers" in out
    assert command(*arguments, "--time-unit", "s", trace=trace)[1] == command(*arguments)[1]


def test_a_load_that_overwhelms_the_memory_gets_no_recommendation(command):
    arguments = "--memory", "2GB", "--contestants", "gdn", "--token-ms", "200", "--json"
    found = json.loads(command(*arguments)[1])
    assert found["recommended_flags"] is None
    assert "overwhelms 2 GB" in found["warnings"][0]
    assert found["peak_running_bytes"] > 3 * found["memory_bytes"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n  {"timestamp": 0}\n]', "a JSON array"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_file_that_only_looks_like_a_trace_is_named(text, cause, command, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(text)
    assert cause in command("--memory", "8GB", trace=trace)[2]


@pytest.mark.parametrize("size", ["80", "0GB", "lots", "9999TB"])
def test_a_size_without_a_unit_or_out_of_range_is_refused(size, command):
    with pytest.raises(SystemExit):
        command("--memory", size)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--memory", "100MB"), "larger --memory"),
        (("--memory", "8GB", "--plot", "absent/plot.png"), "Cannot write the plot"),
        (("--memory", "8GB", "--block-size", "16"), "line 1"),
        (("--memory", "8GB", "--max-pause", "5"), "Give --agents"),
        (("--memory", "8GB", "--page-size", "48"), "--page-size must be"),
        (("--memory", "8GB", "--tp-size", "3"), "2 KV heads"),
        (("--gpu", "abacus"), "h100"),
        ((), "Give --memory or --gpu"),
        (("--memory", "8GB", "--agentx"), "Give --agents"),
        (("--memory", "8GB", "--accept-length", "3"), "--speculative-num-draft-tokens"),
        (
            (
                *("--memory", "8GB", "--hicache-ratio", "1", "--agentx", "--agents", "2"),
                *("--contestants", "gdn_unified"),
            ),
            "SGLang refuses --enable-unified-memory",
        ),
    ],
)
def test_bad_input_ends_with_one_message(arguments, cause, command):
    status, out, error = command(*arguments)
    assert (status, out) == (2, "")
    assert cause in error


def test_replicas_compare_routers_for_each_contestant(command):
    arguments = "--memory", "3GB", "--replicas", "3"
    found = json.loads(command(*arguments, "--json")[1])
    rates, busiest = found["hit_rate"], found["busiest_replica_share"]
    assert list(rates) == ["gdn/round_robin", "gdn/kv", "gdn/checkpoints", "ceiling"]
    assert rates["gdn/round_robin"] < min(rates["gdn/kv"], rates["gdn/checkpoints"])
    assert (found["replicas"], busiest["gdn/round_robin"]) == (3, pytest.approx(1 / 3, abs=0.02))
    _, out, _ = command(*arguments, "--contestants", "stock_tuned")
    assert "stock_tuned/kv" in out and "/checkpoints" not in out and "busiest replica" in out


def test_replicas_are_refused_in_a_closed_loop(command):
    status, _, err = command("--memory", "3GB", "--replicas", "2", "--agents", "4")
    assert status == 2 and "--replicas needs an open loop" in err
