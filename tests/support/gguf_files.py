"""GGUF files with real headers and no real weights. They are sparse, so any size is free."""

import struct

# Llama 3 8B's shape: 128 KiB of KV cache for each token.
SHAPE = {
    "block_count": 32,
    "context_length": 131072,
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}
_KINDS = {int: (4, "<I"), float: (6, "<f"), bool: (7, "<?"), str: (8, ""), list: (9, "")}


def _packed(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(data := value.encode())) + data
    if isinstance(value, list):
        return struct.pack("<IQ", _KINDS[type(value[0])][0], len(value)) + b"".join(
            map(_packed, value)
        )
    return struct.pack(_KINDS[type(value)][1], value)


def write_gguf(path, fields, tensors, version=3):
    """`tensors` are sizes in bytes, by name."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(fields))
    for key, value in fields.items():
        header += _packed(key) + struct.pack("<I", _KINDS[type(value)][0]) + _packed(value)
    offset = 0
    for name, size in tensors.items():
        header += _packed(name) + struct.pack("<IQIQ", 1, size // 32 * 8, 0, offset)
        offset += size // 32 * 32
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % 32))
        file.truncate(file.tell() + offset)
    return path


def write_model(path, size=1 << 20, architecture="llama", shape=(), tensors=(), **fields):
    own = {f"{architecture}.{k}": v for k, v in (SHAPE | dict(shape)).items() if v is not None}
    fields = {"general.architecture": architecture, **own, **fields}
    return write_gguf(path, fields, {"token_embd.weight": size, **dict(tensors)})


def write_projector(path, width=4096):
    fields = {"general.architecture": "clip", "clip.vision.projection_dim": width}
    return write_gguf(path, fields, {"mm.0.weight": 1 << 20})
