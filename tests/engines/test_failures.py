import json

import pytest

from proxy.engines.failures import Cause, failure_from_response
from tests.support.wire import Recording


@pytest.mark.parametrize(
    ("name", "cause", "status"),
    [
        ("llamacpp/error_bad_json", Cause.MISTAKE, 400),
        ("llamacpp/error_image_unsupported", Cause.MISTAKE, 400),
        ("llamacpp/embeddings_overflow", Cause.MISTAKE, 400),
        ("llamacpp/error_n_above_slots", Cause.MISTAKE, 400),
        ("llamacpp/overflow", Cause.OVERFLOW, 400),
        ("llamacpp/shared_context_exhausted", Cause.POOL_FULL, 500),
        ("llamacpp/loading_chat", Cause.LOADING, 503),
        ("llamacpp/embeddings_disabled", Cause.DECLINED, 400),
        ("llamacpp/error_unauthorized", Cause.DECLINED, 401),
        ("ollama/error_unknown_model", Cause.DECLINED, 404),
        ("ollama/error_tools_unsupported", Cause.MISTAKE, 400),
        ("ollama/api_chat_overflow_no_truncate", Cause.OVERFLOW, 400),
    ],
)
def test_recorded_errors(name, cause, status):
    recording = Recording(name)
    failure = failure_from_response(recording.status, recording.content)
    assert (failure.cause, failure.status) == (cause, status)


@pytest.mark.parametrize(
    ("message", "tokens", "window"),
    [
        ("maximum context length is 4096 tokens. It has at least 4097 input tokens", None, 4096),
        ("the model's context length is only 4096 tokens", None, 4096),
        ("The prompt is longer than the maximum model length of 4096.", None, 4096),
        ("max_tokens=9000 cannot be greater than max_model_len=4096", None, 4096),
        (
            "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).",
            5000,
            4090,
        ),
        ("the prompt is longer than the context length currently available", None, None),
        ("max_completion_tokens is too large: 9000", None, None),
        (
            "The input (5000 tokens) is longer than the model's context length (4096 tokens)",
            5000,
            4096,
        ),
        ("maximum context length of 4096 tokens: 900 tokens from the input messages", 900, 4096),
        (
            "Trying to keep the first 5000 tokens when context overflows. However, the model is "
            "loaded with a context length of only 4096 tokens",
            5000,
            4096,
        ),
        ("Reached context length of 4096 tokens, but this model does not support", None, 4096),
        ("Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)", 5000, 4096),
        ("greater than the context length (n_keep: 5000>= n_ctx: 4096)", 5000, 4096),
        ("Prompt length 5000 is greater than max_seq_len 4096", 5000, 4096),
        ("Prompt length 5000 exceeds the available context size of 4096 tokens", 5000, 4096),
    ],
)
@pytest.mark.parametrize("flat", [True, False])
def test_overflow_wordings(message, tokens, window, flat):
    body = {"object": "error", "message": message} if flat else {"error": {"message": message}}
    failure = failure_from_response(400, json.dumps(body).encode())
    assert (failure.cause, failure.prompt_tokens, failure.window) == (
        Cause.OVERFLOW,
        tokens,
        window,
    )
