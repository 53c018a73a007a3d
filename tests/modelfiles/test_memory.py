"""Each expected figure is worked out by hand from the published shape of a model of that kind."""

import shlex

import pytest

from proxy.config.flags import LlamaFlags, llama_flags, read_llama_flags
from proxy.config.schema import BackendSettings
from proxy.modelfiles import fit_params
from proxy.modelfiles.headers import HeaderCache
from proxy.modelfiles.memory import VramEstimator, from_header
from tests.support.cards import GIB
from tests.support.gguf_files import write_model

MIB = 1 << 20
HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def lengths(size, suffix=""):
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.group_count": 16, "ssm.state_size": 128}
STATE = 4 * (3 * (4096 + 2 * 16 * 128) + 128 * 4096)
MODELS = {
    "dense": ("llama", {}),
    "no groups": ("llama", {KV_HEADS: None}),
    "gemma3": ("gemma3", {"block_count": 62, KV_HEADS: 16, WINDOW: 1024, **lengths(128)}),
    "gpt-oss": ("gpt-oss", {"block_count": 24, WINDOW: 128, **lengths(64)}),
    "gemma4": (
        "gemma4",
        {"block_count": 6, KV_HEADS: [8, 8, 2, 8, 8, 2], "attention.shared_kv_layers": 3}
        | {WINDOW: 512, PATTERN: [True, True, False] * 2, **lengths(512), **lengths(256, "_swa")},
    ),
    "phi3": ("phi3", {WINDOW: 2047}),  # llama.cpp does not slide it
    "mla": (
        "deepseek2",
        {"block_count": 61, KV_HEADS: 1, "attention.key_length_mla": 192}
        | {"attention.kv_lora_rank": 512, "rope.dimension_count": 64},
    ),
    "qwen35": (
        "qwen35",
        {"block_count": 33, "nextn_predict_layers": 1, "full_attention_interval": 4}
        | {KV_HEADS: 4, **lengths(256), **SSM},
    ),
    "granite": ("granitehybrid", {"block_count": 10, KV_HEADS: [0] * 9 + [8], **SSM}),
    "mamba": ("mamba2", {HEADS: 0, KV_HEADS: 0, **SSM}),
    "bert": ("bert", {"attention.causal": False}),
}


def flags_of(text):
    return LlamaFlags(read_llama_flags(shlex.split(text), {}))


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    paths = {
        n: str(write_model(folder / f"{n}.gguf", 4 * GIB, *each)) for n, each in MODELS.items()
    }
    experts = {"blk.0.ffn_up_exps.weight": 16 * GIB}
    paths["mixture"] = str(write_model(folder / "moe.gguf", 2 * GIB, tensors=experts))
    tables = {"per_layer_token_embd.weight": 4 * GIB, "output.weight": GIB}
    tables["blk.0.ffn_up.weight"] = 8 * GIB
    paths["tables"] = str(write_model(folder / "tables.gguf", GIB, tensors=tables))
    read = HeaderCache().of(paths.values())
    return {name: read[path] for name, path in paths.items()}


@pytest.mark.parametrize(
    ("model", "flags", "kv"),
    [
        ("dense", "-c 8192", 1024 * MIB),
        ("dense", "", 16 * GIB),
        ("dense", "-c 8192 -ctk q8_0 -ctv q4_0", (272 + 144) * MIB),
        ("dense", "-c 1000 -np 3", 3 * 512 * 128 * 1024),
        ("no groups", "-c 4096", 2048 * MIB),
        ("gemma3", "-c 32768 -np 1", (10 * 32768 + 52 * 1536) * 16 * 256 * 2),
        ("gemma3", "-c 32768", (10 * 32768 + 52 * 4608) * 16 * 256 * 2),
        ("gemma3", "-c 32768 -np 2", (10 * 32768 + 52 * 2 * 1536) * 16 * 256 * 2),
        ("gemma3", "-c 1024 -np 1", 62 * 1024 * 16 * 256 * 2),
        ("gemma3", "-c 32768 --swa-full", 62 * 32768 * 16 * 256 * 2),
        ("gpt-oss", "-c 131072 -np 1", (3072 + 18) * MIB),
        ("gemma4", "-c 8192 -np 1", (2 * 1024 * 8 * 512 + 8192 * 2 * 1024) * 2),
        ("phi3", "-c 8192", 1024 * MIB),
        ("mla", "-c 32768", 61 * 32768 * 576 * 2),
        ("qwen35", "-c 65536 -np 1", 8 * 65536 * 4 * 512 * 2 + 24 * STATE),
        ("qwen35", "-c 65536", 8 * 65536 * 4 * 512 * 2 + 4 * 24 * STATE),
        ("granite", "-c 8192 -np 1", 8192 * 8 * 256 * 2 + 9 * STATE),
        ("mamba", "-c 65536 -np 2", 2 * 32 * STATE),
        ("bert", "-c 512", 0),
    ],
)
def test_the_cache_of_each_kind_of_model(headers, model, flags, kv):
    assert from_header(headers[model], flags_of(flags), on_cards=True).kv == kv


@pytest.mark.parametrize(
    ("flags", "weights", "kv"),
    [("-ngl 99", 18, 1), ("-ngl 16", 9, 0.5), ("--cpu-moe", 2, 1), ("-ncmoe 8 -nkvo", 14, 0)],
)
def test_what_the_flags_keep_on_the_cpu_is_not_counted(headers, flags, weights, kv):
    needs = from_header(headers["mixture"], flags_of(f"-c 8192 {flags}"), on_cards=True)
    assert (needs.weights / GIB, needs.kv / GIB) == (weights, kv)


@pytest.mark.parametrize(("flags", "weights"), [("", 9), ("--n-cpu-ffn 16", 5)])
def test_tables_that_stay_in_main_memory_are_not_counted_on_a_card(headers, flags, weights):
    needs = [from_header(headers["tables"], flags_of(flags), on_cards=b) for b in (True, False)]
    assert [each.weights / GIB for each in needs] == [weights, 14]


def test_built_in_speculation_has_a_cache_and_buffers_of_its_own(headers):
    plain, drafting, by_ngrams = (
        VramEstimator(flags_of(f"-c 65536 --spec-type {kind}"), headers["qwen35"]).at()
        for kind in ("none", "draft-mtp", "ngram-mod")
    )
    assert (drafting.kv - plain.kv, by_ngrams) == (65536 * 4 * 512 * 2, plain)
    assert drafting.total - plain.total > drafting.kv - plain.kv


@pytest.mark.parametrize("gib", [5.5, 9, 13.3, 20])
def test_the_largest_context_fits_and_the_next_does_not(headers, gib):
    estimator = VramEstimator(flags_of("-c {context}"), headers["dense"])
    context = estimator.largest_context(int(gib * GIB))
    assert estimator.at(context).total <= gib * GIB < estimator.at(context + 4096).total
    assert (estimator.largest_context(99 * GIB), estimator.largest_context(GIB)) == (131072, None)


@pytest.mark.parametrize(
    ("script", "total"),
    [
        ('printf "ROCm0 2000 300 100\\nROCm1 1000 200 50\\nHost 400 0 20\\n"', 3650 * MIB),
        ('echo "error: invalid argument: --fit-print" >&2; exit 1', None),
    ],
)
async def test_llama_fit_params_wins_where_it_works(headers, tmp_path, script, total):
    program = tmp_path / "llama-fit-params"
    program.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n{script}\n')
    program.chmod(0o755)
    estimator = VramEstimator(flags_of("-m m.gguf --jinja -c 8192 -fa -ctk q8_0"), headers["dense"])
    better = await fit_params.corrected(estimator, 0, {"PATH": str(tmp_path)})
    assert (better and better.at().total) == total
    asked = (tmp_path / "asked").read_text()
    assert "--ctx-size 8192 --cache-type-k q8_0 --flash-attn on --fit-print on" in asked


@pytest.mark.parametrize(("more", "copies"), [("", 2), ("--no-mmap", 1), ("-lm none", 1)])
async def test_weights_that_a_cpu_repacks_are_counted(headers, tmp_path, more, copies):
    log = "CPU_REPACK model buffer size = 0.00 MiB"
    (program := tmp_path / "llama-fit-params").write_text(
        f"#!/bin/sh\necho Host 0 300 100\necho {log} >&2\n"
    )
    program.chmod(0o755)
    model = headers["dense"]
    estimator = VramEstimator(flags_of(f"-m m.gguf -c 8192 {more}"), model, on_cards=False)
    needs = (await fit_params.corrected(estimator, 0, {"PATH": str(tmp_path)})).at()
    assert (needs.weights, needs.total) == (model.size, copies * model.size + 400 * MIB)


async def test_llamacpps_one_program_is_asked_with_its_subcommand(headers, tmp_path):
    (program := tmp_path / "llama").write_text(
        '#!/bin/sh\n[ $1 = fit-params ] && echo "CUDA0 7 2 1"\n'
    )
    program.chmod(0o755)
    flags = llama_flags(BackendSettings(command="llama serve -m m.gguf -c 8192"))
    better = await fit_params.corrected(
        VramEstimator(flags, headers["dense"]), 0, {"PATH": str(tmp_path)}
    )
    assert better.at().total == 10 * MIB
