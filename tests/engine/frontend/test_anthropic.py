import copy

import pytest

from sglang_gdn_cache.engine.frontend.anthropic import count_creation, drop_billing_header

HEADER = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"


def text(content):
    return {"type": "text", "text": content}


@pytest.mark.parametrize(
    ("system", "left"),
    [
        ([text(HEADER), text("Rules.")], [text(""), text("Rules.")]),
        (f"{HEADER}\n\nRules.", "Rules."),
        ([text(f"Never send {HEADER}")], [text(f"Never send {HEADER}")]),
    ],
)
def test_only_the_billing_line_of_a_system_prompt_goes(system, left):
    def body(content):
        messages = [{"role": "system", "content": content}, {"role": "user", "content": HEADER}]
        return copy.deepcopy({"system": content, "messages": messages})

    request = body(system)
    drop_billing_header(request)
    assert request == body(left)


@pytest.mark.parametrize("body", [{}, {"system": 5, "messages": 5}, {"system": [5, {"text": 5}]}])
def test_a_malformed_body_is_left_for_sglang_to_refuse(body):
    before = copy.deepcopy(body)
    drop_billing_header(body)
    assert body == before


@pytest.mark.parametrize(("saved", "created"), [(0, 0), (100, 0), (130, 30)])
def test_the_three_counts_add_up_to_the_prompt(saved, created):
    usage = {"input_tokens": 50, "cache_read_input_tokens": 100}
    count_creation(usage, saved)
    assert (usage["cache_creation_input_tokens"], sum(usage.values())) == (created, 150)
