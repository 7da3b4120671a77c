"""--gdn-cache-prefill-ahead on live servers, through the official clients."""

import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_gdn_cache.cli import main
from sglang_gdn_cache.cpu.model import build_adapter, build_model
from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.contestants import AHEAD
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from testbed import metrics, next_turns
from testbed.next_turns import TOKENIZER, Chat, Messages, Responses, guessed, outcomes
from tests.live import faults
from tests.live.test_safety import AdministeredServer

pytestmark = pytest.mark.live

REASONING, REPLY, QUERY, SLOTS, KV_TOKENS = 20, 120, 10, 16, 6000
OWN_TOKENS = (
    QUERY
    + len(TOKENIZER.encode("<|im_start|>user\n<|im_end|>\n"))
    + len(TOKENIZER.encode("<|im_start|>assistant\n<think>\n"))
)
FLAGS = (
    *AHEAD.flags,
    *next_turns.FLAGS,
    "--enable-metrics",
    *("--max-mamba-cache-size", SLOTS, "--max-total-tokens", KV_TOKENS),
    *("--max-running-requests", 4),
)
CHECKS = {"SGLANG_ENABLE_RUNNING_REQS_CHECK": "1", "SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1"}


def serve(model, planted, *flags, **env):
    env |= CHECKS | planted[1] | next_turns.budget(REASONING)
    return AdministeredServer(model, *FLAGS, *flags, env=env)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return build_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return faults.switch_in(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def started(model, adapter, planted):
    lora = "--lora-paths", f"tuned={adapter}", "--lora-backend", "torch_native"
    with serve(model, planted, *lora) as server:
        yield server


@pytest.fixture
def server(started):
    started.flush()
    yield started
    metrics.require_no_leak(started, SLOTS)
    assert "Received output for" not in started.log.read_text()


def fill(server):
    client = Client(server, "fill")
    for _ in range(SLOTS // 2):
        client.ask_together([client.tokens(KV_TOKENS // SLOTS + 60) for _ in range(2)])


def count(server, name):
    metrics.settle(server)
    return metrics.total(server, f"sglang:{name}")


def scripted_loop(server, seed=0, result=600, **extra):
    """A chat just before its answer, at the end of a tool loop that the server has not seen."""
    chat = Chat(server, seed, stream=False, tools=True, **extra)
    chat.messages.append({"role": "user", "content": chat.text(100)})
    for step in map(str, range(4)):
        call = {"id": step, "function": {"name": "read", "arguments": "{}"}}
        said = {"role": "assistant", "reasoning_content": chat.text(20), "tool_calls": [call]}
        result_of = {"role": "tool", "tool_call_id": step, "content": chat.text(result)}
        chat.messages += [said, result_of]
    return chat


def judge_next_query(chat, reference, most_computed=OWN_TOKENS, **fields):
    prompt = chat.next_prompt(QUERY)
    reply = chat.server.generate(prompt, 4, **fields)
    assert reference.difference(prompt, reply) < TOLERANCE
    assert most_computed is None or len(prompt) - cached(reply) <= most_computed
    return reply


@pytest.mark.parametrize("steps", [0, 5], ids=["reply", "tool loop"])
@pytest.mark.parametrize("client", [Chat, Messages, Responses])
def test_the_next_query_computes_only_its_own_tokens(server, reference, client, steps):
    fill(server)
    chat = client(server, steps, tools=bool(steps))
    chat.loop(steps, 100, 100, REASONING)
    with guessed(server):
        assert len(chat.send(REPLY).said) > 50
    if client is Chat:
        judge_next_query(chat, reference)
    assert chat.ask(QUERY, 1).computed <= OWN_TOKENS


def test_a_client_that_drops_the_reasoning_of_its_calls_has_them_computed_too(server):
    chat = scripted_loop(server, result=20)
    for message in chat.messages:
        message.pop("reasoning_content", None)
    with guessed(server):
        chat.send(REASONING + 100, calls=True)
    del chat.messages[-1]["reasoning_content"]
    chat.give_result("x")
    assert chat.send(1).computed <= OWN_TOKENS


def test_a_next_turn_that_extends_the_reply_is_not_computed(server):
    before = count(server, "gdn_cache_ahead_tokens_total")
    call = "<tool_call>\n<function=read>\n<parameter=path>\npool.py\n</parameter>\n</function>\n"
    # The model is made to write a call just as the template will render it.
    body = scripted_loop(server, result=20).body() | {
        "regex": re.escape(call + "</tool_call>"),
        "logit_bias": {SPECIAL_IDS[tag]: 100 for tag in ("<tool_call>", "</tool_call>")},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with guessed(server, "not_needed"):
        reply = server.post("/v1/chat/completions", body).json()
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    assert count(server, "gdn_cache_ahead_tokens_total") == before


def test_a_guess_belongs_to_its_tenant_and_its_adapter(server, model, adapter, reference):
    own = {"cache_salt": "ours", "lora_path": "tuned", "extra_key": "key"}
    chat = Chat(server, **own)
    with guessed(server):
        chat.ask(100, REPLY)
    for field in own:
        others = {key: value for key, value in own.items() if key != field}
        assert cached(server.generate(chat.next_prompt(QUERY), 1, **others)) == 0
    judge_next_query(chat, Reference(model, adapter=adapter), **own)


def test_a_guess_shows_in_its_own_metrics_alone(server, tmp_path, capsys):
    server.post(
        "/configure_logging", {"dump_requests_folder": str(tmp_path), "dump_requests_threshold": 1}
    )
    theirs = [
        *("num_requests_total", "queue_time_seconds_count", "time_to_first_token_seconds_count"),
        *("gdn_cache_requests_total", "prompt_tokens_total", "gdn_cache_prompt_tokens_total"),
        *("prefill_effective_tokens_total", "cached_tokens_total"),
    ]
    ours = [f"gdn_cache_ahead_{name}_total" for name in ("forwards", "tokens", "tokens_saved")]
    before = {name: count(server, name) for name in theirs + ours}
    growth = lambda names: [count(server, name) - before[name] for name in names]  # noqa: E731
    chat = scripted_loop(server)
    with guessed(server):
        turn = chat.send(REPLY)
    assert growth(theirs) == [1, 1, 1, 1, *[turn.prompt_tokens] * 3, 0]
    (dump,) = tmp_path.iterdir()
    assert len(pickle.loads(dump.read_bytes())["requests"]) == 1
    server.post("/configure_logging", {"dump_requests_folder": ""})

    query = server.post("/v1/tokenize", chat.body() | {"messages": chat.messages[:1]})
    query_end = len(query.json()["tokens"]) - 2
    ahead = chat.ask(QUERY, 1).cached - query_end
    assert growth(ours) == [-(-ahead // 1024), ahead, ahead]
    assert main(["explain", server.url]) == 0
    assert "Prefill ahead computed" in capsys.readouterr().out


def test_chunks_are_small_and_few_while_another_request_decodes(server, reference):
    client, chat = Client(server), scripted_loop(server, result=50)
    before = [count(server, f"gdn_cache_ahead_{name}_total") for name in ("forwards", "tokens")]
    steps = count(server, "cuda_graph_passes_total")
    other = client.stream(client.tokens(20), 3000, sampling={"ignore_eos": True})
    next(other)
    with guessed(server):
        chat.send(REPLY)
    steps = count(server, "cuda_graph_passes_total") - steps
    other.close()
    forwards, tokens = (
        count(server, f"gdn_cache_ahead_{name}_total") - earlier
        for name, earlier in zip(("forwards", "tokens"), before, strict=True)
    )
    assert forwards == -(-tokens // 256) > 2
    assert steps > 100 * forwards
    judge_next_query(chat, reference)


def test_no_guess_runs_while_requests_wait(server):
    client, before = Client(server), count(server, "gdn_cache_ahead_forwards_total")
    chat, ended = Chat(server), outcomes(server)
    with ThreadPoolExecutor(4) as pool:
        answered = pool.submit(chat.ask, 100, 2 * REPLY)
        time.sleep(0.2)
        # Only one of these fits in the pool at a time, although there is room for a chunk.
        long = [
            pool.submit(client.ask, client.tokens(3000), 400, sampling={"ignore_eos": True})
            for _ in range(3)
        ]
        answered.result()
        while sum(each.done() for each in long) < 1:
            time.sleep(0.01)
        assert count(server, "gdn_cache_ahead_forwards_total") == before
        assert outcomes(server) == ended


def flush(server, _):
    server.post("/flush_cache")


def update(server, weights):
    """Load a judge's weights from their folder, and return that judge."""
    judge, folder = weights
    assert server.post("/update_weights_from_disk", {"model_path": str(folder)}).json()["success"]
    return judge


def paused(mode):
    def pause(server, weights):
        server.post("/pause_generation", {"mode": mode})
        flush(server, weights)
        server.post("/continue_generation", {})

    return pause


def release(server, _):
    server.post("/release_memory_occupation", {"tags": ["kv_cache"]})
    server.post("/resume_memory_occupation", {"tags": ["kv_cache"]})


CONTROLS = {"flush": flush, "update": update, "release": release}
CONTROLS |= {f"pause {mode}": paused(mode) for mode in ("abort", "in_place", "retract")}


def control_after_a_reply(server, reference, control, changed, has_begun):
    """The guess has five chunks, which must have been slowed."""
    chat, before = scripted_loop(server, control.__name__, result=1100), outcomes(server)
    forwards = count(server, "gdn_cache_ahead_forwards_total")
    chat.send(1)
    while has_begun and count(server, "gdn_cache_ahead_forwards_total") == forwards:
        assert outcomes(server) == before
        time.sleep(0.01)
    judge = control(server, changed)
    forwards = count(server, "gdn_cache_ahead_forwards_total")
    time.sleep(0.5)
    assert count(server, "gdn_cache_ahead_forwards_total") == forwards
    assert outcomes(server) - before in [{"cancelled": 1}, *[{}] * (not has_begun)]
    reply = judge_next_query(chat, judge or reference, None)
    assert cached(reply) == 0 or reply["meta_info"]["gdn_cache"]["tier"] == "storage"
    if judge:
        update(server, (reference, server.model))


@pytest.mark.parametrize("has_begun", [False, True], ids=["at once", "in mid-guess"])
@pytest.mark.parametrize("name", CONTROLS)
def test_a_control_request_finds_an_idle_server(
    server, switch, reference, changed, name, has_begun
):
    switch.write_text("guesses slowed")
    control_after_a_reply(server, reference, CONTROLS[name], changed, has_begun)


@pytest.mark.slow
def test_a_shutdown_does_not_wait_for_a_guess(model, planted, switch):
    """In chunks of 16 tokens, the guess would take over a minute."""
    switch.write_text("guesses slowed")
    with serve(model, planted, "--chunked-prefill-size", 16) as server:
        scripted_loop(server, result=1100).send(1)
        time.sleep(1)
        assert count(server, "gdn_cache_ahead_forwards_total")
        server.process.terminate()
        assert server.process.wait(30) == 0
        log = server.log.read_text()
    assert "Remaining number of requests 0" in log and "Traceback" not in log
    assert "killing them" not in log, "SGLang has had to kill a late scheduler"


HOST = "--enable-hierarchical-cache", "--hicache-ratio", 4
ATTENTION_RANKS = "--tp-size", 2, "--attn-dp-size", 2
MODES = {
    "no overlap": ("qwen3_5", "--disable-overlap-schedule", "--gdn-cache-eviction", "lru"),
    "unified": ("qwen3_5", "--enable-unified-memory", "--enable-mixed-chunk"),
    "pages": ("qwen3_5", "--page-size", 16, "--chunked-prefill-size", 512),
    "host": ("qwen3_5", *HOST),
    "storage": ("qwen3_5", *HOST, "--hicache-storage-backend", "file"),
    "MTP": ("qwen3_5_mtp", "--speculative-algorithm", "NEXTN"),
    "tensor": ("qwen3_next", "--tp-size", 2),
    "pipeline": ("qwen3_5_deep", "--pp-size", 2),
    "data": ("qwen3_5", "--dp-size", 2, "--tokenizer-worker-num", 2),
    "attention": ("qwen3_5", *ATTENTION_RANKS),
    "local control": ("qwen3_5", *ATTENTION_RANKS, "--enable-dp-attention-local-control-broadcast"),
    "KDA": ("kimi_linear", "--enable-priority-scheduling", "--incremental-streaming-output"),
    "vision": ("qwen3_5_vl", "--gdn-cache-eviction", "greedy-dual"),
    "deterministic": ("qwen3_5", "--enable-deterministic-inference"),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_computes_ahead_and_yields_to_control(tmp_path, planted, switch, mode):
    kind, *flags = MODES[mode]
    model = build_model(tmp_path / kind, kind)
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "store")}
    env["SGLANG_USE_PICKLE_IPC"] = str(int(mode != "data"))
    reference, page = Reference(model), {"pages": 16, "deterministic": 64}.get(mode, 1)
    with serve(model, planted, *flags, **env) as server:
        fill(server)
        for seed in range(3):
            chat = scripted_loop(server, seed)
            chat.stream = True
            with guessed(server):
                chat.send(REPLY)
            judge_next_query(chat, reference, OWN_TOKENS + page - 1)
        switch.write_text("guesses slowed")
        for name in "flush", "pause retract", "release":
            control_after_a_reply(server, reference, CONTROLS[name], None, has_begun=True)
        assert "Received output for" not in server.log.read_text()
