"""Every checkpoint of a prompt comes from one forward, at its exact depth."""

import pytest
import requests

from sglang_gdn_cache.core.prefix import common_length
from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.reference import TOLERANCE

pytestmark = pytest.mark.live


@pytest.fixture
def client(server, request):
    server.flush()
    return Client(server, request.node.name)


@pytest.fixture(scope="module")
def chat():
    """Renders messages, each given as a role and a text."""
    tokenizer = build_tokenizer()

    def render(*messages, prompt=True):
        turns = [{"role": role, "content": text} for role, text in messages]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=prompt, return_dict=False)

    return render


def prefills(server):
    """The rows of each prefill forward so far, by SGLang's log."""
    # The scheduler logs a step after it has sent the replies, and answers this after both.
    requests.get(f"{server.url}/server_info", timeout=60).raise_for_status()
    lines = server.log.read_text().splitlines()
    return [int(line.split("#new-seq: ")[1].split(",")[0]) for line in lines if "#new-seq" in line]


@pytest.mark.parametrize("rows", [1, 4])
def test_first_turns_with_four_hints_are_one_forward_and_hit_at_every_depth(
    server, client, chat, reference, rows
):
    systems = [("system", letter * (101 + 7 * i)) for i, letter in enumerate("wxyz"[:rows])]
    question = ("user", "0123456789" * 20)
    prompts = [chat(system, question) for system in systems]
    hints = [2, 163, 164, -1]
    sampling = {"max_new_tokens": 1, "custom_params": {"gdn_checkpoints": hints}}
    for system, prompt in zip(systems, prompts, strict=True):
        # Checking all rows after one prefill would overfill the pool with the checks' own saves.
        server.flush()
        before = len(prefills(server))
        server.post("/generate", {"input_ids": prompts, "sampling_params": [sampling] * rows})
        assert prefills(server)[before:] == [rows]
        # Deepest first: a request's own checkpoints must not serve a later one.
        next_turn = chat(system, question, ("assistant", "So."), ("user", "And?"))
        assert cached(client.ask(prompt, 2)) == len(prompt) - 1
        assert cached(client.ask(next_turn, 2)) == common_length(prompt, next_turn, 1)
        for depth in 164, 163, len(chat(system, prompt=False)):
            assert cached(client.ask(prompt[:depth] + client.tokens(3), 2)) == depth
    assert cached(client.ask(prompts[0][:2] + client.tokens(3), 2)) == 2
    assert client.worst_error(reference) < TOLERANCE


def test_a_replaced_last_message_hits_at_its_start(client, chat, reference):
    first = ("user", "a" * 492)
    assert len(chat(first, prompt=False)) == 500
    client.ask(chat(first, ("user", "b" * 100)))
    assert cached(client.ask(chat(first, ("user", "c" * 100)), 3)) == 500
    assert client.worst_error(reference) < TOLERANCE


def test_a_reply_with_its_last_tokens_changed_hits_as_on_stock(client, reference):
    prompt = client.tokens(20)
    history = prompt + client.ask(prompt, 300)["output_ids"]
    assert cached(client.ask(history[:-3] + client.tokens(3), 3)) == 256
    assert client.worst_error(reference) < TOLERANCE
