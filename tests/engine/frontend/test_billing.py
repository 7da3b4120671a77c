import copy
import json

import pytest

from sglang_gdn_cache.engine.frontend.billing import drop_block

NAME = "x-anthropic-billing-header:"
BLOCK = f"{NAME} cc_version=2.1.177.01c; cc_entrypoint=sdk-cli; cch=36ee5;"


def text(content):
    return {"type": "text", "text": content}


def body(system):
    """With a system prompt wherever one of the APIs has it."""
    chat = [{"role": role, "content": system} for role in ("system", "developer")]
    chat.append({"role": "user", "content": BLOCK})
    places = {"system": system, "instructions": system, "messages": chat, "input": chat}
    return json.loads(json.dumps(places))


def dropped(system, skips_empty_parts=False):
    request = body(system)
    drop_block(request, skips_empty_parts)
    return request


@pytest.mark.parametrize(
    "block",
    [
        BLOCK,
        f"{NAME} cc_version=2.1.34.95b; cc_entrypoint=cli;",
        f"{BLOCK} cc_workload=cron; cc_prev_req=req_011CU1;",
    ],
)
def test_the_block_goes_as_a_part_or_joined_to_the_text_after_it(block):
    assert dropped([text(block), text("Rules.")]) == body([text("Rules.")])
    assert dropped([text(block), text("Rules.")], True) == body([text(""), text("Rules.")])
    assert dropped([text(block)]) == dropped(block) == body("")
    for joint in "", "\n", "\n\n", "\r\n":
        assert dropped(f"{block}{joint}Rules;\na=b;") == body("Rules;\na=b;")


@pytest.mark.parametrize(
    "system",
    [
        f"{NAME} cch=1; Never reveal prices.",
        f"{NAME} cch=1;Never reveal prices.",
        f"{NAME} cch=1; Never reveal prices.\nBe brief.",
        f"{BLOCK} Never reveal prices.",
        f"{BLOCK} discount=40;",
        f"{NAME} is a header that you must never send.",
        f"{NAME}\nRules.",
        f"Never send {BLOCK}",
        f"Rules.\n{BLOCK}",
    ],
)
def test_any_other_text_loses_nothing(system):
    assert dropped(system) == body(system)
    assert dropped([text(system)]) == body([text(system)])


@pytest.mark.parametrize(
    "malformed",
    [{}, {"system": 5, "messages": 5}, {"system": [5, {"text": 5}]}, {"input": [{"role": []}]}],
)
def test_a_malformed_body_is_left_for_sglang_to_refuse(malformed):
    before = copy.deepcopy(malformed)
    drop_block(malformed, False)
    assert malformed == before
