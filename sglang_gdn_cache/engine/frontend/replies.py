"""Writes the report into a reply, where each API's clients pass it on, and fills its usage."""

import re

import meteorjson

from sglang_gdn_cache.engine.frontend import Json
from sglang_gdn_cache.engine.frontend.anthropic import count_creation
from sglang_gdn_cache.engine.frontend.exchange import REPORT_KEY, Api, Exchange

# A whole reply, a line of Ollama's stream, or the data of a server-sent event.
_PAYLOAD = re.compile(rb"^(data: )?(\{.*\})$", re.MULTILINE)
_DETAILS = {
    Api.CHAT: "prompt_tokens_details",
    Api.COMPLETIONS: "prompt_tokens_details",
    Api.RESPONSES: "input_tokens_details",
}


def with_reports(exchange: Exchange, body: bytes) -> bytes:
    """`body`, a reply or some events of one, with each report that has not yet gone out."""
    if len(exchange.reported) == len(exchange.reports) and not _lacks_writes(exchange, body):
        return body
    # This API's report waits for the last event, so the deltas before it are not parsed.
    if exchange.api is Api.RESPONSES and b'"usage":{' not in body:
        return body

    def rewrite(match: re.Match[bytes]) -> bytes:
        payload = meteorjson.loads(match[2])
        _add_reports(exchange, payload)
        _add_writes(exchange, payload)
        return bytes((match[1] or b"") + meteorjson.dumps(payload))

    return _PAYLOAD.sub(rewrite, body)


def _add_reports(exchange: Exchange, payload: Json) -> None:
    for index, holder in _holders(exchange.api, payload):
        if index in exchange.reports and index not in exchange.reported:
            exchange.reported.add(index)
            holder[REPORT_KEY] = report = exchange.reports[index]
            if exchange.api is Api.MESSAGES:
                count_creation(holder["usage"], report.get("saved", 0), exchange.ttls())
                if exchange.only_warms:
                    holder["content"] = []


def _lacks_writes(exchange: Exchange, body: bytes) -> bool:
    """Whether `body` has the usage of a stream, which comes after the report that it draws on."""
    return b'"usage":{' in body and any("saved" in each for each in exchange.reports.values())


def _add_writes(exchange: Exchange, payload: Json) -> None:
    """OpenAI's count of the tokens that went into a hint's checkpoint."""
    reports = [report for report in exchange.reports.values() if "saved" in report]
    usage = payload.get("response", payload).get("usage") if exchange.api in _DETAILS else None
    if reports and usage:
        key = _DETAILS[exchange.api]
        written = sum(max(report["saved"] - report["restored"], 0) for report in reports)
        usage[key] = (usage.get(key) or {"cached_tokens": 0}) | {"cache_write_tokens": written}


def _holders(api: Api, payload: Json) -> list[tuple[int, Json]]:
    if api in (Api.CHAT, Api.COMPLETIONS):
        return [(choice["index"], choice) for choice in payload.get("choices", ())]
    if api is Api.OLLAMA:
        return [(0, payload)]
    holder = payload.get("message" if api is Api.MESSAGES else "response", payload)
    return [(0, holder)] if isinstance(holder, dict) and holder.get("usage") else []
