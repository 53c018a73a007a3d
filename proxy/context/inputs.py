"""The texts of a request that is no chat, in every shape that an engine takes them in."""

from typing import NamedTuple

from proxy.core.jsonio import Json, as_object, objects_in


def byte_size(text: str) -> int:
    """No tokenizer makes more tokens than there are bytes."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class Input(NamedTuple):
    """One prompt of a batch, which has the window to itself."""

    text: str
    # These come on top of its text. They were given as ids, or are what its media cost.
    tokens: int = 0

    @property
    def upper_bound(self) -> int:
        return byte_size(self.text) + self.tokens


def _input(value: object, image_tokens: int) -> Input:
    if isinstance(value, str):
        return Input(value)
    if isinstance(value, list):  # llama.cpp lets ids and texts be mixed.
        texts = [item for item in value if isinstance(item, str)]
        return Input("".join(texts), len(value) - len(texts))
    fields = as_object(value)
    inner = fields.get("prompt_string", fields.get("text"))
    text, ids = _input(None if isinstance(inner, dict) else inner, 0) if inner else Input("")
    media = fields.get("multimodal_data")
    return Input(text, ids + image_tokens * (len(media) if isinstance(media, list) else 0))


def inputs_in(value: object, image_tokens: int) -> list[Input]:
    """The largest comes first, and there is always one."""
    is_a_batch = isinstance(value, list) and value and int not in map(type, value)
    batch = value if isinstance(value, list) and is_a_batch else [value]
    return sorted(
        (_input(each, image_tokens) for each in batch), key=lambda each: -each.upper_bound
    )


def inputs_to_embed_or_rank(body: Json, image_tokens: int) -> list[Input]:
    if "query" not in body:
        return inputs_in(body.get("input", body.get("content")), image_tokens)
    query = _input(body["query"], image_tokens)
    documents = inputs_in(body.get("documents", body.get("texts")), image_tokens)
    return [Input(query.text + each.text, query.tokens + each.tokens) for each in documents]


def around_the_cursor(body: Json) -> Input:
    """What llama.cpp's `/infill` has besides its `prompt`."""
    parts = [_input(body.get(name), 0) for name in ("input_prefix", "input_suffix")]
    parts += (Input(text_of_chunk(chunk)) for chunk in objects_in(body.get("input_extra")))
    return Input("".join(part.text for part in parts), sum(part.tokens for part in parts))


def text_of_chunk(chunk: Json) -> str:
    """Returns the text, with room for the line that llama.cpp puts between two chunks."""
    return f"\n\n--- snippet ---\n\n{chunk.get('filename') or ''}\n{chunk.get('text') or ''}"
