"""How a client stands with one of its limits, in the headers that each API's clients read."""

from datetime import UTC, datetime

from proxy.config.values import format_moment, format_seconds
from proxy.usage.quotas import Standing


def as_openai(standing: Standing, second: int) -> dict[str, str]:
    kind = standing.meter.kind
    return {
        f"x-ratelimit-limit-{kind}": str(standing.limit),
        f"x-ratelimit-remaining-{kind}": str(standing.left),
        f"x-ratelimit-reset-{kind}": format_seconds(standing.resets_at - second),
    }


def as_anthropic(standing: Standing, second: int) -> dict[str, str]:
    name, reset = f"anthropic-ratelimit-{standing.meter.kind}", standing.resets_at
    return as_openai(standing, second) | {
        f"{name}-limit": str(standing.limit),
        f"{name}-remaining": str(standing.left),
        f"{name}-reset": format_moment(datetime.fromtimestamp(reset, UTC)),
    }
