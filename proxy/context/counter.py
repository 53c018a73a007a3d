"""Sizing a prompt with no more work than the decision needs.

From cheap to dear: a bound from its bytes; the remembered count of its opening messages plus
a bound of the rest; the engine's count of that rest; the engine's count of the whole.
"""

import asyncio
import contextlib
import time
from collections import defaultdict

from proxy.context.estimate import TokenEstimator, measure
from proxy.context.inputs import Input
from proxy.context.local_tokenizers import LocalTokenizers
from proxy.context.prompt import MESSAGE_ALLOWANCE, Budget, Prompt, TokenCount
from proxy.core.log import Hints, logger
from proxy.core.recent import Recent
from proxy.engines.failures import failures_of_side_call
from proxy.fleet.catalog import Target, Vocabulary
from proxy.fleet.health import State
from proxy.upstream.peer import PEER_ERRORS

_REMEMBERED_COUNTS = 20_000
_COUNT_TIMEOUT = 2.0
_COUNT_TIMEOUT_PER_BYTE = 3 / (1 << 20)
_PAUSE_AFTER_TIMEOUT = 30.0
_TYPICAL_MESSAGE_OVERHEAD = 5
# A count by the model's tokenizer, or by the estimate, is taken to be off by at most this share.
_TOKENIZER_MARGIN = 0.03
_ESTIMATE_MARGIN = 0.1
# A prompt that will be counted properly once a backend is picked gets the benefit of the doubt.
_BENEFIT_OF_THE_DOUBT = 0.6


class TokenCounter:
    """Counts a prompt's tokens with as little work as its budget allows.

    It owns the remembered counts, the estimators and the local tokenizers. It may ask a backend to
    count, but it takes no slot and refuses no request.
    """

    def __init__(self, hints: Hints) -> None:
        self.tokenizers = LocalTokenizers(hints)
        self._known: Recent[tuple[Vocabulary, int], int] = Recent(_REMEMBERED_COUNTS)
        self._estimators: dict[Vocabulary, TokenEstimator] = defaultdict(TokenEstimator)
        self._paused_until: dict[str, float] = {}

    def count_at_hand(self, prompt: Prompt, target: Target) -> TokenCount:
        """Gives what is known with no work, which settles most budgets."""
        count = prompt.counts.get(target.vocabulary)
        return prompt.bounds if count is None or count.estimated else count

    async def count(
        self, prompt: Prompt, target: Target, budget: Budget | None, *, picked: bool = False
    ) -> TokenCount:
        """A count that settles `budget`; with no budget, the best count to be had."""
        count = self.count_at_hand(prompt, target)
        if not _settles(count, budget):
            count = await self._improve(count, prompt, target, budget, picked)
        prompt.counts[target.vocabulary] = count
        return count

    async def rehearse(self, prompt: Prompt, target: Target) -> TokenCount | None:
        """Tries the prompt on an engine that would cut it without a word. Raises Failed."""
        with failures_of_side_call("read the prompt"):
            async with asyncio.timeout(target.timeouts.first_token):
                tokens = await target.engine.rehearse(target.backend.peer, prompt.body)
        if tokens:
            self.learn(prompt, target, tokens)
        return TokenCount.exactly(tokens) if tokens else None

    def is_proven_to_fit(self, prompt: Prompt, target: Target, budget: Budget) -> bool:
        """Whether it fits, without trusting any estimate."""
        count = self.count_at_hand(prompt, target)
        if not budget.surely_fits(count):
            count = self._bounds(prompt, *self._known_prefix(prompt, target))
        return budget.surely_fits(count)

    def best_guess(self, prompt: Prompt, target: Target) -> int:
        count = prompt.best_count(target.vocabulary)
        if count.is_exact or count.estimated:
            return count.tokens
        return self.estimate(prompt, target)

    def estimate_each(self, inputs: list[Input], target: Target) -> list[int]:
        estimator = self._estimators[target.vocabulary]
        return [
            each.tokens + (estimator.tokens(measure(each.text)) if each.text else 0)
            for each in inputs
        ]

    async def count_each(self, inputs: list[Input], target: Target) -> list[int]:
        """The engine that serves the inputs counts as many as it can in time.

        The rest are estimated.
        """
        counts: list[int] = []
        size = sum(each.upper_bound for each in inputs)
        with contextlib.suppress(TimeoutError, *PEER_ERRORS):
            async with asyncio.timeout(_COUNT_TIMEOUT + size * _COUNT_TIMEOUT_PER_BYTE):
                if target.engine.counts_tokens:
                    for each in inputs:
                        counts.append(await _counted(each, target))
        if rest := inputs[len(counts) :]:
            counts += await asyncio.to_thread(self.estimate_each, rest, target)
        return counts

    def estimate(self, prompt: Prompt, target: Target, start: int = 0) -> int:
        text_tokens = self._estimators[target.vocabulary].tokens(measure(prompt.text(start)))
        return text_tokens + _beyond_text(prompt, start)

    def learn(self, prompt: Prompt, target: Target, tokens: int) -> None:
        """An engine has said how large this prompt really was."""
        vocabulary = target.vocabulary
        if prompt.is_chat:
            self._known.put((vocabulary, prompt.prefix_hashes[-1]), tokens)
            count = prompt.counts.get(vocabulary)
            if count and count.estimated and not prompt.media_tokens():
                actual = tokens - _beyond_text(prompt, 0)
                self._estimators[vocabulary].learn(measure(prompt.text()), actual)
        if len(prompt.inputs) <= 1:  # The figure for a batch may be that of all, or of any one.
            prompt.counts[vocabulary] = TokenCount.exactly(tokens)

    def _known_prefix(self, prompt: Prompt, target: Target) -> tuple[int, int]:
        """How many opening messages have been counted before, and their tokens."""
        prompt.was_looked_up = True
        vocabulary = target.vocabulary
        hashes = prompt.prefix_hashes
        for length in range(len(hashes), 0, -1):
            if tokens := self._known.get((vocabulary, hashes[length - 1])):
                return length, tokens
        return 0, 0

    @staticmethod
    def _bounds(prompt: Prompt, start: int, known: int, rest: int | None = None) -> TokenCount:
        """It takes the tokens of the messages before `start`, and perhaps of the rest."""
        if start == len(prompt.messages):
            return TokenCount.exactly(known)
        low = known - prompt.forgettable(start) - MESSAGE_ALLOWANCE
        if rest is None:
            return TokenCount.between(low, known + prompt.upper_bound(start))
        slack = MESSAGE_ALLOWANCE * (len(prompt.messages) - start) + rest // 10
        return TokenCount.between(
            low + rest - slack, known + rest + slack + prompt.media_tokens(start)
        )

    async def _improve(
        self, count: TokenCount, prompt: Prompt, target: Target, budget: Budget | None, picked: bool
    ) -> TokenCount:
        start, known = self._known_prefix(prompt, target)
        bounds = self._bounds(prompt, start, known) if start else count
        if _settles(bounds, budget):
            return bounds
        if self._may_ask(prompt, target, picked):
            try:
                return await self._ask_engine(prompt, target, budget, start, known)
            except (TimeoutError, *PEER_ERRORS) as error:
                name = target.backend.name
                logger.debug("backend %s did not count a prompt: %r", name, error)
                prompt.failed_counts.add(name)
                if isinstance(error, TimeoutError):
                    self._paused_until[name] = time.monotonic() + _PAUSE_AFTER_TIMEOUT
        engine = target.engine
        recounted = engine.cuts_long_prompts or (engine.counts_tokens and not target.facts.loaded)
        doubt = target.fits_by_itself or (recounted and not picked)
        guess = await self._guess(prompt, target, start, known, doubt=doubt)
        low, tokens, high = (min(max(n, bounds.low), bounds.high) for n in guess)
        return TokenCount(low, tokens, high, estimated=True)

    def _may_ask(self, prompt: Prompt, target: Target, picked: bool) -> bool:
        backend = target.backend
        return (
            target.engine.counts_tokens
            and (picked or (backend.enabled and target.facts.loaded))
            and backend.state is State.UP
            and backend.name not in prompt.failed_counts
            and self._paused_until.get(backend.name, 0) < time.monotonic()
        )

    async def _ask_engine(
        self, prompt: Prompt, target: Target, budget: Budget | None, start: int, known: int
    ) -> TokenCount:
        engine = target.engine
        peer = target.backend.peer
        timeout = _COUNT_TIMEOUT + prompt.bounds.high * _COUNT_TIMEOUT_PER_BYTE
        async with asyncio.timeout(timeout if target.facts.loaded else target.timeouts.first_token):
            if start and budget:
                request = {"model": target.upstream_name, "prompt": prompt.text(start) or " "}
                bounds = self._bounds(prompt, start, known, await engine.count(peer, request))
                if budget.is_settled_by(bounds):
                    return bounds
            tokens = 0
            if prompt.is_chat:
                tokens = await engine.count(peer, prompt.countable_body()) + prompt.media_tokens()
            for each in prompt.inputs:  # The one with the most bytes need not have the most tokens.
                if each.upper_bound > tokens:
                    tokens = max(tokens, await _counted(each, target))
        self._known.put((target.vocabulary, prompt.prefix_hashes[-1]), tokens)
        return TokenCount.exactly(tokens)

    async def _guess(
        self, prompt: Prompt, target: Target, start: int, known: int, *, doubt: bool
    ) -> tuple[int, int, int]:
        if prompt.forgettable(start):
            start = known = 0
        text_tokens = await self.tokenizers.count(prompt.settings.tokenizer, prompt.text(start))
        if text_tokens is None:
            rest = self.estimate(prompt, target, start)
            margin = _ESTIMATE_MARGIN
        else:
            rest = text_tokens + _beyond_text(prompt, start)
            margin = _TOKENIZER_MARGIN
        low = known + int(rest * _BENEFIT_OF_THE_DOUBT) if doubt else known + rest
        return low, known + rest, known + int(rest * (1 + margin))


async def _counted(each: Input, target: Target) -> int:
    request = {"model": target.upstream_name, "prompt": each.text}
    return each.tokens + (
        await target.engine.count(target.backend.peer, request) if each.text else 0
    )


def _settles(count: TokenCount, budget: Budget | None) -> bool:
    return budget.is_settled_by(count) if budget else count.is_exact


def _beyond_text(prompt: Prompt, start: int) -> int:
    turns = len(prompt.messages) - start + (start == 0) if prompt.is_chat else 0
    return _TYPICAL_MESSAGE_OVERHEAD * turns + prompt.media_tokens(start)
