"""Build a small embedding model and a small reranker as GGUF files.

Usage: python make_test_encoders.py FOLDER

Downloads sentence-transformers/all-MiniLM-L6-v2 and cross-encoder/ms-marco-MiniLM-L6-v2, which
are both under Apache-2.0. The files' names do not tell their kinds.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def add_vocabulary(writer, repository):
    """llama.cpp marks the start of a word, where WordPiece marks the rest."""
    ids = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())["model"][
        "vocab"
    ]
    pieces = sorted(ids, key=ids.get)
    is_control = [len(each) > 2 and each[0] + each[-1] == "[]" for each in pieces]
    tokens = [
        each if control else each[2:] if each.startswith("##") else f"\u2581{each}"
        for each, control in zip(pieces, is_control, strict=True)
    ]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if c else gguf.TokenType.NORMAL for c in is_control]
    )
    writer.add_token_type_count(2)


def convert(repository, path, ranks):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    add_vocabulary(writer, repository)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for source, weights in load_file(hf_hub_download(repository, "model.safetensors")).items():
        stem, _, suffix = source.removeprefix("bert.").rpartition(".")
        if suffix != "position_ids" and (ranks or stem not in HEAD):
            name = HEAD.get(stem) or names.get_name(stem)
            writer.add_tensor(f"{name}.{suffix}", weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
convert("sentence-transformers/all-MiniLM-L6-v2", folder / "minilm.gguf", ranks=False)
convert("cross-encoder/ms-marco-MiniLM-L6-v2", folder / "marco.gguf", ranks=True)
