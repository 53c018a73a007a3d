"""How a client stands with one of its limits, in the headers that each API's clients read."""

from datetime import UTC, datetime

from proxy.config.values import format_moment, format_seconds
from proxy.usage.quotas import QuotaStatus


def as_openai(status: QuotaStatus, second: int) -> dict[str, str]:
    kind = status.meter.kind
    return {
        f"x-ratelimit-limit-{kind}": str(status.limit),
        f"x-ratelimit-remaining-{kind}": str(status.left),
        f"x-ratelimit-reset-{kind}": format_seconds(status.resets_at - second),
    }


def as_anthropic(status: QuotaStatus, second: int) -> dict[str, str]:
    name = f"anthropic-ratelimit-{status.meter.kind}"
    reset = status.resets_at
    return as_openai(status, second) | {
        f"{name}-limit": str(status.limit),
        f"{name}-remaining": str(status.left),
        f"{name}-reset": format_moment(datetime.fromtimestamp(reset, UTC)),
    }
