"""A model folder with no weights, for vLLM and SGLang: python make_model.py FOLDER"""

import sys

from transformers import AutoTokenizer, LlamaConfig

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
# Their parsers need each marker to be one token, as it is in Qwen's vocabulary.
tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
tokenizer.save_pretrained(sys.argv[1])
LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=len(tokenizer),
    eos_token_id=tokenizer.eos_token_id,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=1,
    max_position_embeddings=8192,
).save_pretrained(sys.argv[1])
