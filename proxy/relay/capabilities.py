"""The words for a model that cannot do what a request needs."""

from proxy.chat import hosted_tools
from proxy.config.capabilities import Capability
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model

_CANNOT = {
    Capability.VISION: "cannot see images",
    Capability.AUDIO: "cannot hear audio",
    Capability.EMBEDDING: "makes no embeddings",
    Capability.INFILL: "cannot write between a prompt and a suffix",
    Capability.COMPLETION: "only makes embeddings or rankings",
    Capability.LLAMACPP_ROUTES: "is not served by llama.cpp",
}
_INSTEAD = "in the newest message, ask a model that can, or give this one a `fallback` that can"
_FIXES = {
    Capability.VISION: f"Leave out the image {_INSTEAD}",
    Capability.AUDIO: f"Leave out the recording {_INSTEAD}",
    Capability.EMBEDDING: "Ask a model that has `embedding` among its capabilities in /v1/models",
    Capability.INFILL: "That takes a model that was trained for it, on llama.cpp or Ollama",
    Capability.COMPLETION: "Ask a chat model, or use /v1/embeddings or /v1/rerank",
    Capability.LLAMACPP_ROUTES: "Only that engine has the route {path}; use the routes under /v1",
}


def why_unsuitable(lack: Capability) -> str:
    return f"its model {_CANNOT[lack]}"


def not_capable(model: Model, lack: Capability, path: str) -> ApiError:
    message = f"model {model.name} {_CANNOT[lack]}. {_FIXES[lack].format(path=path)}"
    return ApiError(400, "model_not_capable", message, param="model")


def would_ignore(model: Model, field: str, body: Json) -> ApiError:
    if field == "tools":
        return hosted_tools.refusal_of(hosted_tools.kinds_in(body))
    fix = "Send `tools` instead" if field == "functions" else "Leave it out"
    return ApiError(
        400,
        "unsupported_parameter",
        f"the server of model {model.name} would ignore `{field}`, so its reply would not be what "
        f"was asked for. {fix}, or have Turnout drop it with `overrides: {{{field}: null}}`",
        param=field,
    )
