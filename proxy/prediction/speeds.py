"""How long one model takes on one backend: a sum of six terms, fitted to its replies.

Every reply is one equation, or two if it shows where the prompt ended and the output began.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from proxy.prediction.least_squares import Equations


class Work(NamedTuple):
    """What one request asks of a backend, in tokens."""

    uncached: float
    output: float
    backlog: float = 0.0  # So much of earlier prompts had yet to be read.
    queue: float = 0.0  # This is the likely output of the requests that it found there.
    later_prompts: float = 0.0  # These came after it, and were read while it ran.
    others: float = 0.0  # So many requests ran beside it, on average.


class Rates(NamedTuple):
    """What each kind of work takes, in seconds.

    The first reply scales the defaults to its backend.
    """

    per_request: float = 0.02
    per_prompt_token: float = 0.001
    per_output_token: float = 0.025
    per_foreign_token: float = 0.001  # This is for each token of another request's prompt.
    per_queued_token: float = 0.0  # It is not 0 where a server has fewer slots than it tells.
    # This is for each token of output, and each request beside it.
    per_crowded_token: float = 0.001

    def seconds(self, work: Work) -> tuple[float, float]:
        """Returns the seconds for the prompt, and those for the output."""
        prefill, decode = _terms(work)
        return sum(map(mul, prefill, self)), sum(map(mul, decode, self))


def _terms(work: Work) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return (
        (1, work.uncached, 0, work.backlog, work.queue, 0),
        (0, 0, work.output, work.later_prompts, 0, work.output * work.others),
    )


_NOISE = 0.15
_JITTER = 0.005  # The noise is a share of a time, and the jitter is in seconds.
_BRIEF = 0.1  # A hiccup could be most of a reply that takes fewer seconds than this.
_REPLIES_PER_FIT = 8
_KEPT_PER_FIT = 0.93
_KEPT_IN_DOUBT = 0.02
_SURPRISE_KEPT = 0.75
_TOO_SURPRISING = 0.3
_MOST_READ_PER_WRITTEN = 500
_LEAST_SHARE = 0.02  # A rate never falls below this share of its guess.
_LEAST_RATE = 1e-6
_MOST_RATE = 1000.0
# Fitting is dear, so a backend that ends very many replies is judged by a sample of them.
_SECONDS_PER_SAMPLE = 0.05
_SAMPLES_AT_ONCE = 64


def plausible(rates: Sequence[float]) -> Rates:
    """Each fit is the next one's guess, so a rate that no reply pins down could drift for ever."""
    least = (_LEAST_RATE,) * 3 + (0,) * 3
    return Rates(*(min(max(low, rate), _MOST_RATE) for low, rate in zip(least, rates, strict=True)))


class Speeds:
    def __init__(self, rates: Rates | None = None) -> None:
        self.rates = self.guess = plausible(rates or Rates())
        self.is_measured = self.is_settled = rates is not None
        self._equations = Equations(len(self.rates))
        self._replies = 0  # So many replies have come since it was last in doubt.
        self._surprise = 0.0
        self._paid_until = -math.inf

    def takes_a_sample(self, now: float) -> bool:
        if self._paid_until - now >= _SAMPLES_AT_ONCE * _SECONDS_PER_SAMPLE:
            return False
        self._paid_until = max(self._paid_until, now) + _SECONDS_PER_SAMPLE
        return True

    def doubt(self) -> None:
        """What comes next counts for more than all before it."""
        self._equations = self._equations.times(_KEPT_IN_DOUBT / max(self._replies, 1) ** 0.5)
        self._replies = 0
        self._surprise = 0.0
        self.guess = self.rates

    def learn(self, work: Work, seconds: float, decoding: float | None, unsure: float = 0) -> None:
        """`decoding` is the part of `seconds` that went on the output, if that is known.

        The count of uncached tokens may be off by `unsure`.
        """
        slack = unsure * self.rates.per_prompt_token
        (prefill, decode) = _terms(work)
        expected = self.rates.seconds(work)
        if self.is_settled:
            error = (seconds - sum(expected)) / (seconds + sum(expected) + _BRIEF + 2 * slack)
            self._surprise = _SURPRISE_KEPT * self._surprise + (1 - _SURPRISE_KEPT) * error
            # The errors keep their sign, so the speed has changed.
            if abs(self._surprise) > _TOO_SURPRISING:
                self.doubt()
        elif self.is_measured and seconds < sum(expected):
            self.doubt()  # A first reply pays for warming up.
        if not self._replies:
            expected = (0, 0)
        if decoding is None:
            self._add(
                tuple(map(sum, zip(prefill, decode, strict=True))), seconds, sum(expected), slack
            )
        else:
            self._add(prefill, seconds - decoding, expected[0], slack)
            self._add(decode, decoding, expected[1], 0)
        self.is_measured, self.is_settled = True, self.is_measured or seconds > _BRIEF
        self._replies += 1
        if self._replies % _REPLIES_PER_FIT == 0:
            self._equations = self._equations.times(_KEPT_PER_FIT)
        if self._replies % _REPLIES_PER_FIT == 0 or self._replies < 2 * _REPLIES_PER_FIT:
            self._fit(is_divided=decoding is not None)

    def _add(self, terms: tuple[float, ...], seconds: float, expected: float, slack: float) -> None:
        """With the error taken from the greater time, no one reply can pull far."""
        self._equations.add(terms, seconds, _NOISE * max(seconds, expected) + _JITTER + slack)

    def _fit(self, *, is_divided: bool) -> None:
        """The guess decides only what the replies leave open."""
        scale = max(self._equations.best_multiple(self.guess), 1e-6)
        request, prompt, output, *_ = plausible([scale * rate for rate in self.guess])
        prompt = max(prompt, output / _MOST_READ_PER_WRITTEN)  # A guess near 0 would hold it there.
        equations = self._equations.times(1)
        equations.add((1, 0, 0, 0, 0, 0), request, request + _JITTER)
        equations.add((0, 1, 0, 0, 0, 0), prompt, 2 * prompt)
        equations.add((0, 0, 1, 0, 0, 0), output, output)
        equations.add((0, -1, 0, 1, 0, 0), 0, 0.2 * prompt)  # One card reads every prompt.
        equations.add((0, 0, 0, 0, 1, 0), 0, 0.05 * output)
        # In an undivided time, company looks the same as the prompts that the company brings.
        error = 0.05 if is_divided else 0.01
        equations.add((0, 0, -0.04, 0, 0, 1), 0, error * output)
        found = equations.solve()
        floors = (_LEAST_SHARE * rate for rate in (request, prompt, output))
        self.rates = plausible([*map(max, found, floors), *found[3:]])
