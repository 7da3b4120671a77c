"""Each mode that the table marks as run, on a live server, with hits and parity.

A server takes long to start, so some tests cover a model class and a mode together. Mixed
chunks are in test_soak.py.
"""

import base64
import contextlib
import io
import random

import pytest
from PIL import Image

from sglang_gdn_cache.cpu.model import build_adapter, build_model
from sglang_gdn_cache.cpu.tokenizer import SPECIAL_IDS, WORD_IDS
from sglang_gdn_cache.harness.client import Client, cached, finish
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from sglang_gdn_cache.harness.server import Server

pytestmark = pytest.mark.live
slow = pytest.mark.slow

TO_THE_END = {"ignore_eos": True}
TINY_POOLS = ("--max-mamba-cache-size", 12, "--max-total-tokens", 6000)
DRAFT_TREE = (
    *("--speculative-num-steps", "3"),
    *("--speculative-eagle-topk", "2"),
    *("--speculative-num-draft-tokens", "6"),
)
RANKS_MUST_AGREE = {"SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1"}


@pytest.fixture
def serve(tmp_path):
    """Start a server, and judge every reply of its client when the test is over."""

    @contextlib.contextmanager
    def start(kind, *flags, env=None):
        model = build_model(tmp_path / kind, kind)
        with Server(model, "--enable-gdn-cache", *flags, env=env) as server:
            client = Client(server)
            yield client
            server.flush()
        assert client.worst_error(Reference(model)) < TOLERANCE

    return start


def converse(client, page=1, **options):
    """Hits on every kind of save: a snapshot, a branch, and a reply ended by length or a stop."""
    ask = lambda *args, **more: client.ask(*args, **options, **more)  # noqa: E731
    prompt = client.tokens(440)
    first = ask(prompt, 24, sampling=TO_THE_END)
    assert cached(first) == 0
    reply = first["output_ids"]
    assert cached(ask(prompt + reply + client.tokens(30), 4)) == 463 // page * page
    assert cached(ask(prompt[:-4] + client.tokens(90), 4)) == 424 // page * page

    shared = client.tokens(300)
    hits = [cached(ask(shared + client.tokens(200), 2)) for _ in range(3)]
    assert hits == [0, 0, 300 // page * page]

    stopped = ask(prompt, 24, sampling={"stop_token_ids": [reply[11]]})
    assert finish(stopped) == "stop"
    history = prompt + stopped["output_ids"]
    # Off a page, a short reply that stops by itself leaves no checkpoint of its own.
    wanted = len(history) - 1 if page == 1 else 424 // page * page
    assert cached(ask(history + client.tokens(30), 4)) >= wanted


def churn(client):
    """Overfill the pools with concurrent forks, so that hits and evictions interleave."""
    stems = [client.tokens(330) for _ in range(4)]
    replies = []
    for _ in range(4):
        forks = [stem + client.tokens(150) for stem in stems * 2]
        replies += client.ask_together(forks, 4)
    assert any(cached(reply) for reply in replies)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("qwen3_5_moe", (), marks=slow),
        pytest.param("qwen3_5", ("--disable-overlap-schedule",), marks=slow),
        pytest.param("qwen3_5", ("--enable-unified-memory",), marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_a_mode_hits_and_keeps_the_answer(serve, kind, flags):
    with serve(kind, *flags) as client:
        converse(client)
        churn(client)


@slow
@pytest.mark.parametrize("page", [16, 128])
def test_pages_hit_at_their_last_boundary(serve, page):
    with serve("qwen3_5", "--page-size", page) as client:
        converse(client, page)


def test_tensor_parallel_ranks_decide_alike(serve):
    with serve("qwen3_next", "--tp-size", 2, *TINY_POOLS, env=RANKS_MUST_AGREE) as client:
        converse(client)
        churn(client)


@slow
def test_each_data_parallel_rank_has_its_own_pool(serve):
    with serve("qwen3_5", "--dp-size", 2) as client:
        converse(client, routed_dp_rank=0)
        seen_by_the_first = client.answers[0][0]
        hits = [cached(client.ask(seen_by_the_first, routed_dp_rank=1)) for _ in range(2)]
        assert hits == [0, 424]


@pytest.mark.parametrize(
    "flags",
    [
        ("NEXTN",),
        pytest.param(("EAGLE", *DRAFT_TREE), marks=slow),
        pytest.param(("NGRAM", "--disable-overlap-schedule"), marks=slow),
        pytest.param(("NGRAM",), marks=slow),
        pytest.param(("NEXTN", "--page-size", "64", "--enable-unified-memory"), marks=slow),
    ],
    ids="".join,
)
def test_speculation_saves_accepted_tokens_only(serve, flags):
    with serve("qwen3_5_mtp", "--speculative-algorithm", *flags) as client:
        # Replies cross 256, the boundary that a verify snapshots.
        prompt = client.tokens(236)
        whole = client.ask(prompt, 48, sampling=TO_THE_END)
        reply = whole["output_ids"]
        endings = [(length, TO_THE_END) for length in range(19, 34)]
        endings += [(48, {"stop_token_ids": [token]}) for token in dict.fromkeys(reply[18:24])]
        shortfalls, speedups = {}, []
        for length, sampling in endings:
            answer = client.ask(prompt, length, sampling=sampling, cache_salt=str(len(speedups)))
            history = prompt + answer["output_ids"]
            follow_up = client.ask(history + client.tokens(9), 3, cache_salt=str(len(speedups)))
            shortfalls[len(history) - 1] = cached(follow_up)
            speedups.append(answer["meta_info"].get("spec_accept_length", 1))
        assert max(speedups) > 1.1, "no draft was accepted, so nothing was tested"
        for depth, hit in shortfalls.items():
            assert hit >= (256 if depth >= 256 else 192), shortfalls
        assert any(hit == 256 < depth for depth, hit in shortfalls.items()), "no step overshot"
        if "--disable-overlap-schedule" in flags:
            assert any(hit == depth > 256 for depth, hit in shortfalls.items())


@pytest.mark.parametrize(
    "flags",
    [
        (),
        pytest.param(("--hicache-write-policy", "write_back", "--page-size", "64"), marks=slow),
        pytest.param(("--tp-size", "2"), marks=slow),
    ],
    ids="".join,
)
def test_an_evicted_checkpoint_comes_back_from_the_host(serve, flags):
    pools = ("--max-mamba-cache-size", 30, "--max-total-tokens", 6016, "--hicache-ratio", 4)
    with serve(
        "qwen3_5", "--enable-hierarchical-cache", *pools, *flags, env=RANKS_MUST_AGREE
    ) as client:
        prompt = client.tokens(600)
        client.ask(prompt)
        for _ in range(14):
            client.ask(client.tokens(600), 2)
        from_host, from_device = (client.ask(prompt[:-4] + client.tokens(40), 4) for _ in range(2))
        depth = 576 if "--page-size" in flags else 584
        assert cached(from_host) == cached(from_device) == depth
        assert from_host["meta_info"]["cached_tokens_details"]["host"] == depth
        assert from_device["meta_info"]["cached_tokens_details"]["device"] == depth
        tiers = [reply["meta_info"]["gdn_cache"]["tier"] for reply in (from_host, from_device)]
        assert tiers == ["host", "device"]
        history = prompt + client.ask(prompt, 180)["output_ids"]
        assert cached(client.ask(history + client.tokens(9))) >= 768
        churn(client)


def image(seed):
    picture = Image.frombytes("RGB", (128, 96), random.Random(seed).randbytes(128 * 96 * 3))
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return picture, "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


@slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [("qwen3_5_moe_vl", ("--enable-unified-memory",)), ("qwen3_5_vl", ())],
    ids=["moe-unified", "dense"],
)
def test_prompts_that_differ_in_an_image_share_no_state_past_it(serve, kind, flags):
    rng = random.Random(0)
    slot = [SPECIAL_IDS[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end")]
    prompt = rng.choices(WORD_IDS, k=200) + slot + rng.choices(WORD_IDS, k=200)
    with serve(kind, *flags) as client:
        reference = Reference(client.server.model)
        hits = []
        for seed in (0, 0, 1, 1, 2):
            picture, url = image(seed)
            reply = client.server.generate(prompt, image_data=[url])
            assert reference.difference(prompt, reply, [picture]) < TOLERANCE
            hits.append(cached(reply))
        end = reply["meta_info"]["prompt_tokens"] - 16
        assert hits == [0, end, 0, end, 201]
        converse(client)


@slow
def test_no_checkpoint_crosses_lora_adapters(serve, tmp_path):
    adapters = {name: build_adapter(tmp_path / name, seed) for seed, name in enumerate("ab")}
    paths = [f"{name}={path}" for name, path in adapters.items()]
    with serve("qwen3_5", "--enable-lora", "--lora-paths", *paths) as client:
        converse(client)
        prompt = client.answers[0][0]
        for name, path in adapters.items():
            reference = Reference(client.server.model, adapter=path)
            replies = [client.server.generate(prompt, lora_path=name) for _ in range(2)]
            assert [cached(reply) for reply in replies] == [0, 424]
            assert max(reference.difference(prompt, reply) for reply in replies) < TOLERANCE


@slow
def test_bfloat16_hits_are_as_close_as_stock(model, reference):
    """Rounding puts both far beyond the fp32 tolerance, so stock's own error is the measure."""
    errors = {}
    for name, flags in (
        ("stock", ("--hybrid-cache-checkpoints-level", 3)),
        ("ours", ("--enable-gdn-cache",)),
    ):
        with Server(model, "--dtype", "bfloat16", *flags) as server:
            client, found = Client(server), []
            for _ in range(12):
                prompt = client.tokens(440)
                history = prompt + client.ask(prompt, 4, sampling=TO_THE_END)["output_ids"]
                for turn in (history + client.tokens(30), prompt[:-4] + client.tokens(30)):
                    reply = client.ask(turn, 4)
                    assert cached(reply) >= 384
                    found.append(reference.difference(turn, reply))
        errors[name] = sum(found) / len(found)
    assert errors["ours"] < 1.25 * errors["stock"], errors
