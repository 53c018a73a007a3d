"""The errors that clients get, whatever API they speak."""

import re
from typing import Final

OVERFLOW_CODE: Final = "context_length_exceeded"
LIMIT_CODE: Final = "rate_limit_exceeded"
UNKNOWN_MODEL: Final = "unknown"  # A request that names no model of ours is counted under this.
CANCELLED: Final = 499  # This is a status, as in nginx.
CANCELLED_CODE: Final = "cancelled_by_operator"

# Agents look for these anywhere in an error, and answer by compacting the conversation.
_OVERFLOW_WORDS: Final = {
    "maximum context": "largest window",
    "context length": "window length",
    "context_length": "window_length",
    "context size": "window size",
    "context window": "window",
    "token limit": "token cap",
    "too many tokens": "excess tokens",
    "reduce the length": "lessen the size",
    "exceeds the limit": "is over the cap",
    "prompt is too long": "prompt is oversized",
    "prompt exceeds max length": "prompt is oversized",
    "prompt length": "prompt size",
    "input is too long": "input is oversized",
    "input token": "prompt token",
    "max_tokens": "max-tokens",
    "maximum number of tokens": "token cap",
    "max_model_len": "max-model-len",
    "maximum model length": "model window",
    "truncating input": "cutting input",
    "slot context": "slot window",
    "n_ctx_slot": "slot window",
    "tokens in request more than max tokens allowed": "request over the cap",
    "超过最大长度": "超出上限",
    "上下文长度": "窗口大小",
}
_OVERFLOW_PATTERN: Final = re.compile("|".join(_OVERFLOW_WORDS), re.IGNORECASE | re.ASCII)


def without_overflow_words(text: str) -> str:
    replaced = 1
    while replaced:  # A replacement can complete another phrase.
        text, replaced = _OVERFLOW_PATTERN.subn(lambda hit: _OVERFLOW_WORDS[hit[0].lower()], text)
    return text


class ApiError(Exception):
    """A request that ends badly. `message` is the original, for the log."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
        details: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after
        self.details = details  # Anthropic's clients act on these.
        self.request_id = ""  # It is set as the error goes out.

    @property
    def public_message(self) -> str:
        return self.message if self.code == OVERFLOW_CODE else without_overflow_words(self.message)

    @property
    def public_param(self) -> str | None:
        return self.param and without_overflow_words(self.param)


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param=param)


def overflow(tokens: int, limit: int) -> ApiError:
    """Each client recognises a different part of this text, so none of it can change."""
    return ApiError(
        400,
        OVERFLOW_CODE,
        f"prompt is too long: {tokens} tokens > {limit} maximum. "
        f"This model's maximum context length is {limit} tokens. "
        "Your input exceeds the context window; reduce the length of the messages.",
        param="messages",
    )


def overflow_as_told(by_the_engine: str) -> ApiError:
    """Where the window is unknown, the words that clients look for come with no numbers."""
    message = f"prompt is too long. Your input exceeds the context window: {by_the_engine}"
    return ApiError(400, OVERFLOW_CODE, message)
