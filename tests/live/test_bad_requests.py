"""No request stops the server."""

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_gdn_cache.cpu.tokenizer import VOCAB_SIZE

pytestmark = pytest.mark.live

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)

GOOD_IDS = st.lists(st.sampled_from([0, 5, 1001, VOCAB_SIZE - 1]), max_size=3)
IDS = GOOD_IDS | st.lists(st.sampled_from([5, -1, VOCAB_SIZE, 2**31, 2**63 - 1]), max_size=3)
TEXTS = st.sampled_from(["", "a", " ", "\0", "<|im_end|>"])
PROMPTS = st.one_of(
    TEXTS, IDS, *(st.lists(each, min_size=1, max_size=3) for each in (TEXTS, IDS, GOOD_IDS))
)


def post(server, route, body):
    return requests.post(server.url + route, json=body, timeout=60)


def each_of(prompt):
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def flaw_of(prompt):
    """The word that a refusal must have, or None for a prompt that must be served."""
    tokens = [token for each in each_of(prompt) if isinstance(each, list) for token in each]
    if not all(0 <= token < VOCAB_SIZE for token in tokens):
        return "vocabulary"
    return None if all(each_of(prompt)) else "empty"


def generate(prompt, stream, n):
    name = "text" if isinstance(each_of(prompt)[0], str) else "input_ids"
    params = {"max_new_tokens": 1, "n": n}
    return "/generate", {name: prompt, "stream": stream, "sampling_params": params}


def complete(prompt, stream, n):
    return "/v1/completions", {"prompt": prompt, "stream": stream, "n": n, "max_tokens": 1}


def invoke(prompt, stream, n):
    return "/invocations", complete(prompt, stream, n)[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/generate", {"input_ids": [5, 1024]}, "token id 1024 at position 1"),
        ("/v1/completions", {"prompt": [[5], [6, 5000]]}, "token id 5000 at position 1"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "input_ids": [5000]},
            "token id 5000 at position 0",
        ),
    ],
)
def test_a_prompt_that_would_stop_the_scheduler_gets_a_400(server, route, body, cause, stream):
    response = post(server, route, body | {"stream": stream})
    assert response.status_code == 400
    assert cause in response.text


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/vertex_generate", {"instances": [{"input_ids": [5000]}]}),
        ("/v1/score", {"model": "m", "query": [5000], "items": [[5]], "label_token_ids": [5]}),
        ("/v1/score", {"model": "m", "query": "", "items": [""], "label_token_ids": [5]}),
    ],
)
def test_the_other_routes_that_take_tokens_refuse_them_too(server, route, body):
    assert post(server, route, body).status_code == 400


@SEEDED
@given(st.sampled_from([generate, complete, invoke]), PROMPTS, st.booleans(), st.integers(1, 2))
def test_a_prompt_is_served_or_refused_by_its_flaw(server, build, prompt, stream, n):
    response = post(server, *build(prompt, stream, n))
    flaw = flaw_of(prompt)
    # As on stock, this stream has opened by then, and the error is its only event.
    is_late = flaw == "empty" and stream and build is generate
    assert response.status_code == (400 if flaw and not is_late else 200), response.text
    # SGLang's own schema refuses an id too wide for it.
    if flaw and max(len(str(token)) for each in each_of(prompt) for token in [0, *each]) < 10:
        assert flaw in response.text.lower()
    assert flaw or '"error"' not in response.text


EDGES = st.sampled_from([-2, -1, 0, 1, 3, VOCAB_SIZE, 2**31 - 1])
FIELDS = st.fixed_dictionaries(
    {
        "input_ids": st.sampled_from([[5], [5, 6, 7], [[5], [6, 7]], list(range(100))]),
        "sampling_params": st.fixed_dictionaries(
            {"max_new_tokens": st.integers(0, 2)},
            optional={
                "min_new_tokens": st.integers(0, 2),
                "stop_token_ids": st.lists(EDGES, max_size=2),
                "logit_bias": st.dictionaries(EDGES.map(str), st.just(1.0), max_size=1),
                "top_k": EDGES,
                "n": st.integers(1, 2),
                "custom_params": st.fixed_dictionaries(
                    {"gdn_checkpoints": st.lists(EDGES, max_size=2)},
                    optional=dict.fromkeys(
                        ("gdn_ttls", "gdn_marks"), st.lists(EDGES | st.text(max_size=1), max_size=2)
                    ),
                ),
            },
        ),
    },
    optional={
        "stream": st.booleans(),
        "return_logprob": st.booleans(),
        "logprob_start_len": EDGES,
        "top_logprobs_num": EDGES,
        "token_ids_logprob": st.lists(EDGES, max_size=2),
        "cache_salt": st.sampled_from(["", "a"]),
        "session_params": st.sampled_from([{}, {"id": "none"}]),
    },
)


@SEEDED
@given(FIELDS)
def test_no_mixture_of_fields_stops_the_server(server, body):
    assert post(server, "/generate", body).status_code in (200, 400)
    assert server.generate([5, 6], 1)["output_ids"]
