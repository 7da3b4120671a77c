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
    ],
)
def test_bad_input_ends_with_one_message(arguments, cause, command):
    status, out, error = command(*arguments)
    assert (status, out) == (2, "")
    assert cause in error
