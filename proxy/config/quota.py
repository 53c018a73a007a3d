"""A client's limits, as in `60/min`."""

import re
from enum import StrEnum
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, PlainValidator

from proxy.config.values import OneOrMore


class Period(StrEnum):
    MINUTE = "minute"
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"


_SPELLINGS = {
    **{name: period for period in Period for name in (period.value, f"{period}s")},
    "min": Period.MINUTE,
    "h": Period.HOUR,
    "hr": Period.HOUR,
    "d": Period.DAY,
    "mo": Period.MONTH,
}
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_LARGEST = 10**13  # Valkey's scripts write only 14 digits.


class Quota(NamedTuple):
    amount: int
    period: Period


def _quota(value: object) -> Quota:
    text = re.sub(r"(?<=\d)[,_ ](?=\d{3}(?!\d))", "", str(value).strip().lower())
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([kmb]?) *(?:/|per |an? ) *([a-z]+)", text)
    if not match or match[3] not in _SPELLINGS:
        raise ValueError(
            f"`{value}` is not a limit; write it like 60/min, 500/hour, 2M/day or 50M/month"
        )
    if "." in match[1] and not match[2]:
        raise ValueError(f"`{value}` could be read in two ways; leave out the dot")
    if not 1 <= (amount := float(match[1]) * _FACTORS[match[2]]) <= _LARGEST:
        fix = "to shut a client out, use `turnout key revoke`" if amount < 1 else "leave it out"
        raise ValueError(f"`{value}` must allow from 1 to {_LARGEST:,}; {fix}")
    return Quota(round(amount), _SPELLINGS[match[3]])


def _one_a_period(quotas: tuple[Quota, ...]) -> tuple[Quota, ...]:
    if len({quota.period for quota in quotas}) < len(quotas):
        raise ValueError("two of these are for the same period; remove one")
    return quotas


Quotas = Annotated[
    tuple[Annotated[Quota, PlainValidator(_quota, json_schema_input_type=str)], ...],
    OneOrMore,
    AfterValidator(_one_a_period),
]
