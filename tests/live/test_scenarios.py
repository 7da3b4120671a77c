import base64
import io
import random

import openai
import pytest
from PIL import Image

from sglang_gdn_cache.cpu.model import build_model
from sglang_gdn_cache.cpu.tokenizer import build_tokenizer
from sglang_gdn_cache.harness.client import Client, cached
from sglang_gdn_cache.harness.contestants import OURS
from sglang_gdn_cache.harness.reference import TOLERANCE, Reference
from testbed.rewrites import REWRITES, render, said, words
from testbed.scenarios import SCENARIOS, Setting, play

pytestmark = pytest.mark.live

AT_LEAST = {
    "Chat that only appends": [1299],
    "Template drops reasoning": [960, 1152],
    "Rewritten tail crosses a boundary": [960],
    "Aligned prompt, repeated": [960],
    "Regenerate": [960],
    "Second user of a system prompt": [960],
    "System prompt outlives a chat": [960],
    "Sibling of a request still decoding": [1984],
    "Fan-out": [11904],
    "Fork in a long prompt": [4096],
    "Earlier turn edited": [1280],
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_scenario_hits_and_answers_rightly(server, reference, name):
    outcome = play(name, SCENARIOS[name], server, reference, Setting())
    assert [hit.at_least for hit in outcome.hits] == AT_LEAST[name]
    assert outcome.met, outcome


@pytest.mark.parametrize("name", REWRITES)
def test_the_rewrite_hits_and_answers_rightly(server, reference, name):
    outcome = play(name, REWRITES[name], server, reference, Setting())
    assert outcome.met, outcome


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def complete(server, chat):
    body = {"model": "default", "messages": chat, "max_tokens": 1}
    return server.post("/v1/chat/completions", body).json()["choices"][0]["gdn_cache"]


def test_two_questions_that_are_parts_of_one_message_share_the_document(server):
    server.flush()
    client = Client(server)
    document = words(client, Setting(), 500)
    for length in 90, 300:
        chat = [said("user", text_parts(document, words(client, Setting(), length)))]
        report = complete(server, chat)
    assert report["restored"] == len("_user_") + 500 - 1


def test_a_last_part_of_any_length_that_is_not_kept_is_learned(server):
    server.flush()
    client, chat, lost = Client(server), [], []
    for length in 700, 40, 300, 900, 100:
        question, note = (words(client, Setting(), count) for count in (900 - length // 2, length))
        report = complete(server, [*chat, said("user", text_parts(question, note))])
        lost.append(report["kv_matched"] - report["restored"])
        chat += said("user", question), said("assistant", "Yes.")
    assert max(lost) <= 2


class TestAVisionModelThatTakesOneSystemMessage:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("vision")
        # As in Qwen3.5's own template.
        refusal = (
            "{%- for m in messages[1:] if m.role == 'system' -%}"
            "{{ raise_exception('late system message') }}{%- endfor -%}"
        )
        (template := folder / "chat.jinja").write_text(refusal + build_tokenizer().chat_template)
        model = build_model(folder / "model", "qwen3_5_vl")
        with OURS.server(model, "--chat-template", template) as server:
            yield server

    def test_two_questions_on_one_image_share_it(self, server):
        picture = Image.frombytes("RGB", (512, 512), random.Random(0).randbytes(512 * 512 * 3))
        picture.save(encoded := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
        hits, reference = [], Reference(server.model)
        for question in "What is this? " * 9, "Is it red? " * 7:
            prompt = render([said("user", [{"type": "image"}, *text_parts(question)])])
            reply = server.generate(prompt, image_data=[url])
            assert reference.difference(prompt, reply, [picture]) < TOLERANCE
            hits.append(cached(reply))
        assert hits == [0, 264]

    def test_a_report_names_a_developer_message_that_sglang_moved_to_the_top(self, server):
        reports = late_developer_message(server)
        assert ["moved" in report for report in reports] == [False, True, False]
        assert "developer message at input.4" in reports[1]["moved"]
        assert reports[1]["kv_matched"] < 100 < 500 < reports[2]["restored"]


def late_developer_message(server):
    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses.create
    chat, reports = [said("developer", "Be brief."), said("user", "Why? " * 100)], []
    for note in [], [said("developer", "It is late.")], []:
        chat += note
        reports.append(create(model=str(server.model), input=chat, max_output_tokens=16).gdn_cache)
        chat += said("assistant", "So."), said("user", "And?")
    return reports


def test_a_developer_message_that_the_template_leaves_in_place_is_not_reported(server):
    reports = late_developer_message(server)
    assert reports[1]["restored"] > 500 and not any("moved" in report for report in reports)


@pytest.mark.slow
class TestOtherSizes:
    @pytest.fixture(
        scope="class",
        params=[(64, 2048, 1000), (16, 512, 777), (1, 4096, 1411)],
        ids=lambda sizes: "page{}-chunk{}-size{}".format(*sizes),
    )
    @classmethod
    def sized(cls, request, model):
        page, chunk, size = request.param
        with OURS.server(model, "--page-size", page, "--chunked-prefill-size", chunk) as server:
            yield server, Setting(size, page, chunk)

    @pytest.mark.parametrize("name", SCENARIOS | REWRITES)
    def test_the_scenario_hits_and_answers_rightly(self, sized, reference, name):
        server, setting = sized
        outcome = play(name, (SCENARIOS | REWRITES)[name], server, reference, setting)
        assert outcome.met, outcome
