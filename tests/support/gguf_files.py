"""GGUF files with real headers and no real weights. They are sparse, so any size is free."""

import struct

import gguf
import numpy as np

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
    fields["clip.has_vision_encoder"] = True
    return write_gguf(path, fields, {"mm.0.weight": 1 << 20})


def write_working_projector(path):
    """With random weights. The model takes its images, and sees nothing in them."""
    width, writer, chance = 32, gguf.GGUFWriter(path, "clip"), np.random.default_rng(1)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"embedding_length": width, "feed_forward_length": width, "projection_dim": 576}
    sizes |= {"image_size": 64, "patch_size": 8, "block_count": 0, "attention.head_count": 1}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)
    shapes = {"v.patch_embd.weight": (width, 3, 8, 8), "v.position_embd.weight": (64, width)}
    shapes |= {"mm.input_projection.weight": (width, 576), "mm.soft_emb_norm.weight": (width,)}
    for name, shape in shapes.items():
        writer.add_tensor(name, chance.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


def write_working_draft_head(path, model, *, is_whole=True):
    """An EAGLE-3 head for that model, with random weights, so that none of its drafts is right."""
    writer, chance = gguf.GGUFWriter(path, "eagle3"), np.random.default_rng(1)
    fields = gguf.GGUFReader(model).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    width, vocabulary = fields["llama.embedding_length"].contents(), fields["tokenizer.ggml.tokens"]
    sizes = dict.fromkeys(("embedding_length", "feed_forward_length", "target_hidden_size"), width)
    sizes |= {"block_count": 1, "attention.head_count": 9, "context_length": 8192}
    for name, size in sizes.items():
        writer.add_uint32(f"eagle3.{name}", size)
    writer.add_array("eagle3.target_layers", [1, 2, 3])
    writer.add_float32("eagle3.attention.layer_norm_rms_epsilon", 1e-5)
    norms = ("output_norm", "blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm")
    shapes = dict.fromkeys(norms, (width,)) | {"output": (len(vocabulary.data), width)}
    shapes |= {f"blk.0.attn_{each}": (width, 2 * width) for each in "qkv"}
    squares = ("attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes |= {f"blk.0.{each}": (width, width) for each in squares}
    shapes |= {"fc": (width, 3 * width)} if is_whole else {}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
