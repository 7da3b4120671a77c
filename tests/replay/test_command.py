import argparse
import json

import pytest

from sglang_gdn_cache.cli import replay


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
    assert "Recommended flags: --enable-gdn-cache --enable-unified-memory" in out
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")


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
    assert (found["memory_bytes"], found["kv_bytes_per_token"]) == (112e9, 49_152)
    assert found["flags"]["stock_capped"].endswith("lpm --max-running-requests 3 --tp-size 4")


def test_a_target_gives_the_agents_that_fit_and_their_flags(command):
    arguments = "--memory", "1GB", "--ttft", "1", "--seconds", "40", "--max-pause", "1"
    _, out, _ = command(*arguments, "--contestants", "gdn")
    assert "Agents that fit" in out
    assert "Recommended flags: --enable-gdn-cache" in out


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
