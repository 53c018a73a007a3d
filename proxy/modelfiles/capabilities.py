"""What a llama-server will be able to do, going by its flags and its files."""

from proxy.config.capabilities import Capabilities, Capability, known, shown_by_template
from proxy.config.flags import LlamaFlags
from proxy.modelfiles.folders import stem_of
from proxy.modelfiles.headers import ModelKind
from proxy.modelfiles.memory import VramEstimator

_FILLS_IN = ("tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id")


def expected_capabilities(flags: LlamaFlags, files: VramEstimator | None) -> Capabilities:
    # One that reranks also answers with embeddings, which mean nothing.
    embeds = flags.is_on("--embeddings") and not flags.is_on("--reranking")
    told = known(embedding=embeds if flags.program else embeds or None)
    if files is None:
        return told
    model = files.model
    projector = files.projector
    # Its name alone may give its kind, and then it still chats unless a flag agrees.
    is_sure = model.is_encoder or flags.is_on("--embeddings") or flags.is_on("--reranking")
    if is_sure and model.kind(stem_of(flags.values["--model"])) is not ModelKind.CHAT:
        return told | {Capability.COMPLETION: False}
    if flags.values.keys().isdisjoint(("--chat-template", "--chat-template-file")):
        told |= shown_by_template(str(model.fields.get("tokenizer.chat_template", "")))
    # llama.cpp also knows these tokens by their text, so their absence here says nothing.
    told |= known(infill=any(key in model.fields for key in _FILLS_IN) or None)
    if projector:
        vision, audio = (projector.fields.get(f"clip.has_{n}_encoder") for n in ("vision", "audio"))
        return told | known(vision=vision, audio=audio)
    could_get_one = not flags.program or not flags.values.keys().isdisjoint(
        ("--mmproj", "--mmproj-url", "--hf-repo")
    )
    return told if could_get_one else told | known(vision=False, audio=False)
