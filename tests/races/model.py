"""A forward with no weights: a token is a function of the hash of all the tokens before it."""

import random

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify

from tests.races.device import WrongState, roll, states_of
from tests.races.recorder import rows_of

WORDS = 30_000
DRAFT_TOKENS = 6


class HashModel:
    """Knows every request's reply beforehand, so the host never depends on the device's order."""

    def __init__(self, kv_tokens, seed):
        self.tokens, self.truth = {}, {}
        self.kv = np.full(kv_tokens, -1)
        """At each location, the state after the token whose KV is there."""
        self._accepts = random.Random(seed)

    def foresee(self, rid, prompt, namespace, new_tokens):
        tokens, states = list(prompt), states_of(prompt, namespace)
        for _ in range(new_tokens + 3 * DRAFT_TOKENS):
            tokens.append(states[-1] % WORDS)
            states.append(roll(states[-1], tokens[-1], namespace))
        self.tokens[rid], self.truth[rid] = tokens, states

    def __call__(self, batch, on_publish=lambda _: None, **_):
        result = GenerationBatchResult(logits_output=LogitsProcessorOutput(next_token_logits=None))
        speculates = not batch.spec_algorithm.is_none()
        verifies = speculates and batch.forward_mode.is_decode()
        result.accept_lens = torch.ones(len(batch.reqs), dtype=torch.int32) if speculates else None
        if verifies:
            prepare_mamba_track_for_verify(batch)
            result.accept_lens.apply_(lambda _: self._accepts.randint(1, DRAFT_TOKENS))
        rows = list(rows_of(batch, result))
        self._attend(batch, rows)
        firsts = [row.start + 1 if verifies else row.end for row in rows]
        ahead = torch.tensor(
            [self.tokens[r.rid][at : at + DRAFT_TOKENS] for r, at in zip(rows, firsts, strict=True)]
        )
        result.next_token_ids = ahead.flatten() if verifies else ahead[:, 0]
        if speculates:
            result.new_seq_lens = torch.tensor([row.end for row in rows])
            result.speculative_num_draft_tokens = DRAFT_TOKENS
            result.next_draft_input = NgramVerifyInput(
                draft_token_num=DRAFT_TOKENS,
                new_seq_lens=result.new_seq_lens,
                accept_tokens=ahead.flatten().int(),
                accept_lens=result.accept_lens,
            )
            on_publish(result.new_seq_lens)
        return result

    def _attend(self, batch, rows):
        table = batch.req_to_token_pool.req_to_token.numpy()
        for row in rows:
            locations, truth = table[row.cell[1]], self.truth[row.rid]
            if self.kv[locations[: row.start]].tolist() != truth[1 : row.start + 1]:
                raise WrongState(f"{row} attends to KV that is not its own")
            self.kv[locations[row.start : row.end]] = truth[row.start + 1 : row.end + 1]
