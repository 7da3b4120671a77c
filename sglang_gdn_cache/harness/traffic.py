"""Loads for SGLang's serving benchmark, `sglang.benchmark.server_traffic`."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_gdn_cache.harness.server import Server, ServerError

Load = tuple[object, ...]
"""The benchmark's flags that describe a load."""

# The benchmark ends replies at a fixed length, so none closes its reasoning. To let the model's
# template drop it, all but the last eighth of a reply is tagged as reasoning. An append-only
# chat is rendered in plain ChatML, where each prompt extends the last one and its reply.
_TEMPLATE = """\
{%- set plain = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set text = message.content if message.content is string else message.content[0].text -%}
    {%- if message.role == "assistant" and not append_only -%}
        {%- set text = text[:-(text | length // 8)] ~ "</think>" ~ text[-(text | length // 8):] -%}
    {%- endif -%}
    {%- set plain.messages = plain.messages + [{"role": message.role, "content": text}] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- if append_only -%}
    {%- for message in messages -%}
        {{- "<|im_start|>" ~ message.role ~ "\\n" ~ message.content ~ "<|im_end|>\\n" -}}
    {%- endfor -%}
    {{- "<|im_start|>assistant\\n" -}}
{%- else -%}
MODEL_TEMPLATE
{%- endif -%}
"""


def shared_prefixes(groups: int, users: int, prefix: int, question: int, reply: int) -> Load:
    """Return a load of random prompts in groups. Lengths are 90% to 100% of those given."""
    return (
        *("--backend", "sglang", "--tokenize-prompt"),
        *("--dataset-name", "generated-shared-prefix"),
        *("--gsp-num-groups", groups, "--gsp-prompts-per-group", users),
        *("--gsp-system-prompt-len", prefix, "--gsp-question-len", question),
        # A fixed length would also make the benchmark cache prompts in the home folder.
        *("--gsp-output-len", reply, "--gsp-range-ratio", 0.9),
    )


@dataclass(frozen=True)
class ChatShape:
    """The size of a chat load. A message has 50% to 100% of the tokens given for its kind."""

    chats: int
    turns: int
    system: int
    document: int
    question: int
    reply: int


def chats(tokenizer: Any, shape: ChatShape, path: Path, append_only: bool = False) -> Load:
    """Chats under one system prompt, each about its own document. See `write_template`."""
    rng = random.Random(0)
    pieces = (tokenizer.decode([token]) for token in range(min(len(tokenizer), 20_000)))
    words = [piece for piece in pieces if piece.removeprefix(" ").isalnum()]
    # Where a vocabulary has whole words, they encode to one token each.
    words = [word for word in words if word.startswith(" ")] or words

    def message(role: str, size: int) -> dict[str, str]:
        count = rng.randint(size // 2, size)
        return {"role": role, "content": "".join(rng.choices(words, k=count)).strip()}

    system = message("system", shape.system)
    conversations = [
        [{"messages": [system, message("user", shape.document)]}]
        + [{"messages": [message("user", shape.question)]} for _ in range(shape.turns - 1)]
        for _ in range(shape.chats)
    ]
    path.write_text(json.dumps({"conversations": conversations}))
    return (
        *("--backend", "sglang-oai-chat", "--dataset-name", "agentic-trace"),
        *("--dataset-path", path, "--num-prompts", shape.chats),
        *("--sharegpt-output-len", shape.reply),
        "--extra-request-body",
        json.dumps({"chat_template_kwargs": {"append_only": append_only}}),
    )


def write_template(tokenizer: Any, path: Path) -> Path:
    """Write the --chat-template that a server needs for the load of `chats`."""
    path.write_text(_TEMPLATE.replace("MODEL_TEMPLATE", tokenizer.get_chat_template()))
    return path


@dataclass(frozen=True)
class Run:
    seconds: float
    hit_rate: float
    median_ttft_ms: float
    tokens_per_second: float
    ttfts_ms: list[float]


def drive(server: Server, load: Load, concurrency: int, in_process: bool = False) -> Run:
    """Run the benchmark on an empty cache. With `in_process`, later runs skip its imports."""
    results, log = server.log.with_suffix(".jsonl"), server.log.with_suffix(".traffic.log")
    results.unlink(missing_ok=True)
    flags = [
        *map(str, load),
        *("--base-url", server.url, "--max-concurrency", str(concurrency)),
        *("--output-file", str(results), "--output-details"),
        *("--flush-cache", "--cache-report", "--disable-tqdm"),
    ]
    with log.open("w") as output:
        if in_process:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                _call(flags)
        else:
            command = [sys.executable, "-m", "sglang.benchmark.server_traffic", *flags]
            subprocess.run(command, stdout=output, stderr=output, check=False)
    if not results.exists():
        raise ServerError(f"The serving benchmark failed:\n{log.read_text()[-3000:]}")
    result = json.loads(results.read_text())
    if errors := [error for error in result["errors"] if error]:
        raise ServerError(f"{len(errors)} of the benchmark's requests failed: {errors[0]}")
    return Run(
        seconds=result["duration"],
        hit_rate=result["cache_report"]["cache_hit_rate_pct"] / 100,
        median_ttft_ms=result["median_ttft_ms"],
        tokens_per_second=result["output_throughput"],
        ttfts_ms=[1e3 * seconds for seconds in result["ttfts"]],
    )


def _call(flags: list[str]) -> None:
    from sglang.benchmark.server_traffic import run_benchmark
    from sglang.benchmark.traffic_args import TrafficArgs

    parser = argparse.ArgumentParser()
    TrafficArgs.add_cli_args(parser)
    run_benchmark(TrafficArgs.from_cli_args(parser.parse_args(flags)))
