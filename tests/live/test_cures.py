"""Each cause in docs/misses.md: the reply and the metrics name it, and its cure makes a hit."""

import json
import random
import re
from collections import Counter

import pytest

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.harness.client import random_tokens
from sglang_gdn_cache.harness.server import Server, has_gpu
from testbed import metrics

pytestmark = pytest.mark.live

PLAIN_TEMPLATE = """{% for m in messages %}{{ m.role }}: {{ m.content }}
{% endfor %}assistant:"""


def tokens(seed, count):
    return random_tokens(random.Random(seed), count)


def words(seed, count):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=count))


def ask(server, prompt, **fields):
    return server.generate(prompt, 1, logprobs=False, **fields)["meta_info"]["gdn_cache"]


def chat(server, system, question="?", **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 1, **fields}
    return server.post("/v1/chat/completions", body).json()["choices"][0]["gdn_cache"]


def tools(*names):
    functions = [{"name": name, "description": words(name, 300)} for name in names]
    return [{"type": "function", "function": function} for function in functions]


def counts(server, name, label):
    metrics.settle(server)
    found = Counter()
    for sample in metrics.samples(server, f"sglang:gdn_cache_{name}"):
        found[sample.labels[label]] += sample.value
    return found


def misses(server, case, reason, *options):
    """Run `case` from an empty cache. Some reply, and the metrics, must give `reason`."""
    server.flush()
    before = counts(server, "requests_total", "reason")
    lost = counts(server, "tokens_lost_total", "reason")
    found = [report for report in case(server, *options) if report["reason"] == reason]
    assert found
    assert counts(server, "requests_total", "reason")[reason] - before[reason] >= len(found)
    lost = counts(server, "tokens_lost_total", "reason")[reason] - lost[reason]
    assert (lost > 0) == (reason != "new_prompt")
    return found[0]


def hits(server, case, *options):
    server.flush()
    assert {report["reason"] for report in case(server, *options)} == {"hit"}


# Each case returns the reports of the requests that ought to hit.


def timestamp(server, cured=False):
    rules, reports = words("rules", 900), []
    for now in ("09:15", "10:42", "23:07"):
        system, question = (rules, f"{now}?") if cured else (f"{now} {rules}", "?")
        reports.append(chat(server, system, question, tools=tools("a"), cache_salt="mine"))
    return reports[1:]


def tool_order(server, cured=False):
    orders = [sorted(order) if cured else order for order in ("abcd", "dcba")]
    return [chat(server, "Be brief.", tools=tools(*each), cache_salt="mine") for each in orders][1:]


def billing(server):
    def send(call):
        texts = f"x-anthropic-billing-header: cch={call};", words("rules", 600)
        system = [{"type": "text", "text": text} for text in texts]
        messages = [{"role": "user", "content": "?"}]
        body = {"model": "m", "max_tokens": 1, "system": system, "messages": messages}
        return server.post("/v1/messages", body | {"cache_salt": "mine"}).json()["gdn_cache"]

    return [send(call) for call in ("1a2b", "9f8e")][1:]


def logprobs(server, cured=False):
    prompt = tokens(0, 600)
    ask(server, prompt)
    return [ask(server, prompt, return_logprob=True, logprob_start_len=590 if cured else 0)]


def tenant(server, field, cured=False):
    return [chat(server, words(0, 300), **{field: "a" if cured else name}) for name in "ab"][1:]


def document(server, cured=False):
    hint = {"custom_params": {"gdn_checkpoints": [300]}} if cured else {}
    return [ask(server, tokens(0, 300) + tokens(n, 150), sampling=hint) for n in (1, 2)][1:]


def rewritten_tail(server):
    return [ask(server, tokens(0, 128) + tokens(n, 120)) for n in (1, 2)][1:]


def long_prompt(server):
    return [ask(server, tokens(0, 1030) + tokens(n, 900)) for n in (1, 2)][1:]


def system_prompt(server):
    return [chat(server, words(0, 150), words(n, 300)) for n in (1, 2)][1:]


def crowd(server):
    prompts = [tokens(n, 200) for n in range(8)]
    server.post("/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 4}})
    return [ask(server, prompt) for prompt in prompts]


def newcomer(server):
    for _ in range(3):
        for n in range(8):
            ask(server, tokens(n, 1200))
    return [ask(server, tokens("new", 200)) for _ in range(2)][1:]


def cycle(server, prompts, length):
    return [ask(server, tokens(n, length)) for _ in range(2) for n in range(prompts)][prompts:]


def ranks(server, cured=False):
    key = {"prompt_cache_key": "a"} if cured else {}
    return [chat(server, words(0, 300), **key) for _ in range(2)][1:]


MANY, LONG, TOO_MUCH = (20, 200), (4, 800), (12, 1500)


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (timestamp, (), "varies_early"),
        (tool_order, (), "varies_early"),
        (logprobs, (), "prompt_logprobs"),
        (tenant, ("cache_salt",), "new_prompt"),
        (document, (), "not_checkpointed"),
    ],
)
def test_a_cause_that_the_client_cures(server, case, options, reason):
    misses(server, case, reason, *options)
    hits(server, case, *options, True)


def test_a_prompt_that_varies_early_says_where_and_at_what_cost(server):
    report = misses(server, timestamp, "varies_early")
    messages = [{"role": "system", "content": "@"}, {"role": "user", "content": "?"}]
    rendered = server.post("/v1/tokenize", {"messages": messages, "tools": tools("a")}).json()
    assert report["parted_at"] == rendered["tokens"].index(ord("@"))
    assert 700 < report["repeated"] < 940


def test_another_tenant_is_not_told_that_it_repeats_a_prompt(server):
    server.flush()
    reports = [ask(server, [n, *tokens(0, 600)], cache_salt=salt) for n, salt in enumerate("aba")]
    assert ["repeated" in report for report in reports] == [False, False, True]


def launch(model, *flags, pool_mb=256):
    env = {"SGLANG_GDN_CPU_POOL_MB": str(pool_mb)}
    common = "--enable-gdn-cache", "--enable-metrics", "--context-length", 4096
    return Server(model, *common, *flags, env=env)


def cure_of(server, reason, capsys):
    assert main(["explain", server.url, "--json"]) == 0
    losses = json.loads(capsys.readouterr().out)["losses"]
    return next(loss["cure"] for loss in losses if loss["reason"] == reason)


def slots_in(cure):
    return int(re.search(r"--max-mamba-cache-size (\d+)", cure)[1])


@pytest.mark.slow
@pytest.mark.skipif(has_gpu(), reason="sizes the CPU platform's pools")
class TestCausesThatTheOperatorCures:
    def test_with_the_caches_flags_and_more_slots(self, model, tmp_path, capsys):
        template = tmp_path / "plain.jinja"
        template.write_text(PLAIN_TEMPLATE)
        flags = "--max-mamba-cache-size", 8, "--max-running-requests", 8
        flags += "--gdn-cache-billing-header", "keep", "--chat-template", template
        flags += "--gdn-cache-keys", "separate"
        with launch(model, *flags) as server:
            misses(server, billing, "varies_early")
            assert tenant(server, "prompt_cache_key")[0]["reason"] == "new_prompt"
            assert "--gdn-cache-keys shared" in cure_of(server, "other_key", capsys)
            for case in (rewritten_tail, long_prompt, system_prompt):
                misses(server, case, "not_checkpointed")
            assert "No checkpoints at message boundaries" in server.log.read_text()
            for case, cause in ((crowd, "no_slot"), (newcomer, "not_worth_it")):
                before = counts(server, "skips_total", "cause")[cause]
                misses(server, case, "save_skipped")
                assert counts(server, "skips_total", "cause")[cause] > before
            misses(server, cycle, "evicted", *MANY)
            assert slots_in(cure_of(server, "evicted", capsys)) > 8

        flags = "--max-mamba-cache-size", 200, "--gdn-cache-tail-tokens", 120
        flags += "--chunked-prefill-size", 512, "--gdn-cache-chunk-tokens", 256
        with launch(model, *flags) as server:
            for case in (billing, rewritten_tail, long_prompt, system_prompt, crowd, newcomer):
                hits(server, case)
            hits(server, tenant, "prompt_cache_key")
            hits(server, cycle, *MANY)

    def test_with_another_division_of_the_same_memory(self, model, capsys):
        with launch(model, "--mamba-full-memory-ratio", 9, pool_mb=8) as server:
            misses(server, cycle, "evicted", *LONG)
            flags = re.search(r"Give (.*?),", cure_of(server, "evicted", capsys))[1].split()
        with launch(model, "--mamba-full-memory-ratio", 9, *flags, pool_mb=8) as server:
            hits(server, cycle, *LONG)

    def test_with_one_memory_and_then_more_of_it(self, model, capsys):
        with launch(model, "--enable-unified-memory", pool_mb=8) as server:
            empty = counts(server, "slots", "role").total()
            hits(server, cycle, *LONG)
            hits(server, cycle, *MANY)
            misses(server, cycle, "evicted", *TOO_MUCH)
            assert "mamba" not in cure_of(server, "evicted", capsys)
            # The pool is full to within one prompt, and both gauges say so.
            used, slots = counts(server, "bytes", "use"), counts(server, "slots", "role")
            assert used["kv"] + used["states"] > 0.8 * used.total() > 5e6
            assert slots["free"] < 0.2 * empty
            server.flush()
            assert +counts(server, "bytes", "use") == {"free": used.total()}
            assert counts(server, "slots", "role")["free"] >= empty
        with launch(model, "--enable-unified-memory", pool_mb=32) as server:
            hits(server, cycle, *TOO_MUCH)

    def test_with_a_host_tier(self, model):
        host = "--enable-hierarchical-cache", "--hicache-ratio", 4
        with launch(model, "--enable-unified-memory", *host, pool_mb=8) as server:
            hits(server, cycle, *TOO_MUCH)

    def test_with_a_larger_host_under_speculation(self, tmp_path, capsys):
        model = build_model(tmp_path, "qwen3_5_mtp")
        flags = "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 3
        flags += "--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4
        flags += "--enable-hierarchical-cache", "--hicache-ratio"
        with launch(model, *flags, 0.5, pool_mb=8) as server:
            misses(server, cycle, "evicted", *TOO_MUCH)
            assert "--hicache-ratio" in cure_of(server, "evicted", capsys)
        with launch(model, *flags, 4, pool_mb=8) as server:
            hits(server, cycle, *TOO_MUCH)

    def test_with_a_key_that_chooses_the_rank(self, model):
        with launch(model, "--dp-size", 2, "--load-balance-method", "round_robin") as server:
            misses(server, ranks, "new_prompt")
            hits(server, ranks, True)
