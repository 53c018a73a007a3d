"""Build a small GGUF chat model for tests against a real llama-server or Ollama.

Usage: python make_test_model.py OUT.gguf

Downloads SmolLM2-135M-Instruct (Apache-2.0) and stores its matrices as Q8_0 (145 MB).
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (importing it teaches numpy the checkpoint's bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

Json = dict[str, Any]
Weights = NDArray[np.float32]


def download_json(name: str) -> Json:
    document: Json = json.loads(Path(hf_hub_download(REPO, name)).read_bytes())
    return document


def add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_name(REPO.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, config: Json) -> None:
    tokenizer = download_json("tokenizer.json")
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    control = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    merges = tokenizer["model"]["merges"]  # either "a b" or ["a", "b"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(download_json("tokenizer_config.json")["chat_template"])


def interleave_rotary_rows(weights: Weights, heads: int) -> Weights:
    """Reorder each head's rows from (x0, x1, ..., y0, y1, ...) to (x0, y0, x1, y1, ...).

    The checkpoint rotates row i with row i + half; GGUF's llama rotates neighbours.
    """
    rows = np.arange(len(weights)).reshape(heads, 2, -1)
    order = np.stack([rows[:, 0], rows[:, 1]], axis=-1).ravel()
    return weights[order]


def add_tensors(writer: gguf.GGUFWriter, config: Json) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for source, stored in sorted(load_file(hf_hub_download(REPO, "model.safetensors")).items()):
        name = names.get_name(source, try_suffixes=(".weight",))
        if name is None:
            raise SystemExit(f"no GGUF name for tensor {source}")
        weights = stored.astype(np.float32)
        if ".attn_q." in name:
            weights = interleave_rotary_rows(weights, config["num_attention_heads"])
        elif ".attn_k." in name:
            weights = interleave_rotary_rows(weights, config["num_key_value_heads"])
        if weights.ndim == 1:  # norms stay float32
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, q8), raw_dtype=q8)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Convert {REPO} to GGUF.")
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    out: Path = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(out.name + ".partial")

    config = download_json("config.json")
    writer = gguf.GGUFWriter(partial, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, config)
    add_tensors(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)
    print(f"wrote {out} ({out.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
