"""The server that `verify` examines, through the routes that any of its clients may use."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sglang_gdn_cache.cli.remote import RemoteError, base_url, fetch
from sglang_gdn_cache.engine.launch.settings import BACKEND, ENABLE_FLAG

Tokens = list[int]
Logprobs = list[dict[int, float]]
"""For each position, its likeliest next tokens with their logprobs, the likeliest first."""

_TOP_LOGPROBS = 20
# A busy server may hold a cold request back for minutes.
_TIMEOUT = 900
# Stands for a logprob that is not a number, which SGLang writes as null.
IMPOSSIBLE = -100.0


class Reply(NamedTuple):
    cached: int
    reason: str
    output: Tokens
    logprobs: Logprobs


class Row(NamedTuple):
    """A request for the logprobs along `tail`, which follows `prefix`."""

    prefix: Tokens
    tail: Tokens
    salt: str


def fresh_salt() -> str:
    return f"gdn-verify-{secrets.token_hex(12)}"


class Endpoint:
    def __init__(self, server: str, api_key: str | None) -> None:
        self.url, self._api_key = base_url(server), api_key
        self.info: dict[str, Any] = self._ask("/server_info")
        if not isinstance(self.info, dict) or "radix_cache_backend" not in self.info:
            raise RemoteError(f"{self.url} is not an SGLang server. Name a replica, not a router.")
        if self.info["radix_cache_backend"] != BACKEND:
            raise RemoteError(f"{self.url} does not run this cache. Start it with {ENABLE_FLAG}.")
        if self.info["disaggregation_mode"] != "null":
            raise RemoteError(
                f"{self.url} cannot answer alone. Verify a server with the same model and flags, "
                "but without --disaggregation-mode."
            )
        if self.info["skip_tokenizer_init"]:
            raise RemoteError(
                f"{self.url} has no tokenizer. Verify a server with the same model and flags, "
                "but without --skip-tokenizer-init."
            )
        self.ranks: int = len(self.info["internal_states"])
        """How many data-parallel ranks there are, each with a cache of its own."""
        self.rank = 0
        self._weights: set[str | None] = set()

    def tokenize(self, **request: object) -> Tokens:
        return list(self._ask("/tokenize", request)["tokens"])

    def generate(
        self, prompt: Tokens, salt: str, new_tokens: int = 1, hints: Sequence[int] = ()
    ) -> Reply:
        """An ordinary request, with no logprobs, which would keep it out of some kinds of batch."""
        sampling: dict[str, object] = {"max_new_tokens": new_tokens, "ignore_eos": True}
        if hints:
            sampling["custom_params"] = {"gdn_checkpoints": list(hints)}
        return self._read(self._generate(sampling, input_ids=prompt, cache_salt=salt))

    def score(self, rows: Sequence[Row]) -> list[Reply]:
        """Send `rows` together. SGLang reuses no more of a row than its prefix."""
        replies = self._generate(
            {"max_new_tokens": 1},
            input_ids=[row.prefix + row.tail for row in rows],
            cache_salt=[row.salt for row in rows],
            logprob_start_len=[len(row.prefix) for row in rows],
            return_logprob=True,
            top_logprobs_num=_TOP_LOGPROBS,
        )
        scored = [self._read(reply) for reply in replies]
        if not all(reply.logprobs and all(reply.logprobs) for reply in scored):
            raise RemoteError(f"{self.url} does not return the logprobs of a prompt.")
        return scored

    def _generate(self, sampling: Mapping[str, object], **fields: object) -> Any:
        if self.ranks > 1:
            fields["routed_dp_rank"] = self.rank
        return self._ask("/generate", {"sampling_params": {"temperature": 0, **sampling}, **fields})

    def _ask(self, route: str, body: object = None) -> Any:
        try:
            return fetch(self.url + route, _TIMEOUT, body, self._api_key).json()
        except ValueError:
            raise RemoteError(f"{self.url}{route} did not answer with JSON.") from None
        except RemoteError as error:
            if error.status == 401:
                raise RemoteError(f"{error} Give the server's key with --api-key.") from None
            raise

    def _read(self, reply: Mapping[str, Any]) -> Reply:
        meta = reply["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise RemoteError(f"The server aborted a request: {meta['finish_reason']}.")
        self._weights.add(meta.get("weight_version"))
        if len(self._weights) > 1:
            raise RemoteError("The server's weights changed meanwhile. Verify between two updates.")
        # SGLang gives a tail's first token no entry.
        logprobs = [
            {token: IMPOSSIBLE if logprob is None else logprob for logprob, token, _ in top}
            for top in meta.get("input_top_logprobs", [])[1:]
        ]
        reason = meta.get("gdn_cache", {}).get("reason", "")
        return Reply(meta["cached_tokens"], reason, reply["output_ids"], logprobs)
