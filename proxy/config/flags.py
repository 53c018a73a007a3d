"""What the flags of a llama-server or a vLLM tell about it before it has ever run."""

import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proxy.config.schema import BackendSettings

CONTEXT = "{context}"
INSTALLING_LLAMA_SERVER = (
    "Install it with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or put "
    "a build for your card from https://github.com/ggml-org/llama.cpp/releases on the PATH"
)
FILE_FLAGS = ("--model", "--mmproj", "--model-draft")
RUNS_VLLM = re.compile(r"(?:^|[\s/])vllm(?:\s|$|\.entrypoints)")
_LLAMA_SERVER = re.compile(r"(?:.*/)?(?:llama-server[\w.-]*|llama\.cpp:server.*)")
# This one program has all of llama.cpp's tools as subcommands.
_LLAMA_APP = re.compile(r"(?:.*/)?llama(?:\.exe)?")
_SERVES_VLLM = re.compile(r"(?:^|[\s/])vllm(?: serve\s|\.entrypoints|-openai)")
_VLLM_SHARE = 0.9  # This is its default. Later versions take a little more.
_OTHER_READERS_OF_GGUF = re.compile(r"llama_cpp|kobold|sglang|sd-server|whisper|llamafile")
_AUTOMATIC_SLOTS = 4
_CELLS_AT_A_TIME = 256

# Each flag's long name, with its other spellings and the variables that stand for it.
_WITH_A_VALUE = {
    "--model": ("-m", "MODEL"),
    "--hf-repo": ("-hf", "-hfr", "HF_REPO"),
    "--model-url": ("-mu", "MODEL_URL"),
    "--mmproj": ("-mm", "MMPROJ"),
    "--mmproj-url": ("-mmu", "MMPROJ_URL"),
    "--chat-template": ("CHAT_TEMPLATE",),
    "--chat-template-file": ("CHAT_TEMPLATE_FILE",),
    "--model-draft": ("-md", "--spec-draft-model", "MODEL_DRAFT", "SPEC_DRAFT_MODEL"),
    "--spec-type": ("SPEC_TYPE",),
    "--kv-unified-per-slot": ("KV_UNIFIED_PER_SLOT",),
    "--n-cpu-ffn": ("-ncffn", "N_CPU_FFN"),
    "--moe-cache-mib": ("MOE_CACHE_MIB",),
    "--ctx-size": ("-c", "CTX_SIZE"),
    "--parallel": ("-np", "N_PARALLEL"),
    "--batch-size": ("-b", "BATCH"),
    "--ubatch-size": ("-ub", "UBATCH"),
    "--cache-type-k": ("-ctk", "CACHE_TYPE_K"),
    "--cache-type-v": ("-ctv", "CACHE_TYPE_V"),
    "--flash-attn": ("-fa", "FLASH_ATTN"),
    "--n-gpu-layers": ("-ngl", "--gpu-layers", "N_GPU_LAYERS"),
    "--n-cpu-moe": ("-ncmoe", "N_CPU_MOE"),
    "--override-tensor": ("-ot", "OVERRIDE_TENSOR"),
    "--override-kv": ("OVERRIDE_KV",),
    "--rope-scaling": ("ROPE_SCALING_TYPE",),
    "--rope-scale": ("ROPE_SCALE",),
    "--rope-freq-scale": ("ROPE_FREQ_SCALE",),
    "--yarn-orig-ctx": ("YARN_ORIG_CTX",),
    "--device": ("-dev", "DEVICE"),
    "--split-mode": ("-sm", "SPLIT_MODE"),
    "--tensor-split": ("-ts", "TENSOR_SPLIT"),
    "--fit-target": ("-fitt", "FIT_TARGET"),
    "--pooling": ("POOLING",),
    "--slot-save-path": (),
    "--load-mode": ("-lm", "LOAD_MODE"),
}
_SWITCHES = {
    "--kv-unified": ("-kvu", "KV_UNIFIED"),
    "--embeddings": ("--embedding", "EMBEDDINGS"),
    "--reranking": ("--rerank", "RERANKING"),
    "--swa-full": ("SWA_FULL",),
    "--cpu-moe": ("-cmoe", "CPU_MOE"),
    "--no-kv-offload": ("-nkvo", "NO_KV_OFFLOAD"),
    "--no-mmproj": ("--no-mmproj-auto", "NO_MMPROJ"),
    "--no-mmproj-offload": ("NO_MMPROJ_OFFLOAD",),
    "--no-repack": ("-nr",),
    "--no-mmap": (),
}
# These flags and variables say the opposite of a switch above.
_OPPOSITES = {
    "--kv-unified": ("-no-kvu", "--no-kv-unified", "NO_KV_UNIFIED"),
    "--no-kv-offload": ("-kvo", "--kv-offload", "KV_OFFLOAD"),
    "--no-mmproj": ("--mmproj-auto", "MMPROJ_AUTO"),
    "--no-mmproj-offload": ("--mmproj-offload", "MMPROJ_OFFLOAD"),
    "--no-repack": ("--repack", "REPACK"),
    "--no-mmap": ("--mmap", "MMAP"),
}
_SWITCHED_OFF_BY = {each: name for name, others in _OPPOSITES.items() for each in others}
_ON = ("1", "on", "true", "enabled")
_KNOWN = _WITH_A_VALUE | _SWITCHES
_LONG_NAMES = {each: name for name, others in _KNOWN.items() for each in (name, *others)}
# With these, a window may be longer than the one that the header gives.
_STRETCHING = (
    "--override-kv",
    "--rope-scaling",
    "--rope-scale",
    "--rope-freq-scale",
    "--yarn-orig-ctx",
)
_ADDING_UP = ("--override-tensor", "--override-kv")


def is_llama_server(program: str) -> bool:
    return _LLAMA_SERVER.fullmatch(program) is not None or is_llama_app(program)


def is_llama_app(program: str) -> bool:
    return _LLAMA_APP.fullmatch(program) is not None


def _starts_llama_server(words: Sequence[str]) -> bool:
    if is_llama_app(words[0]):
        return words[1:2] in (("serve",), ("server",))
    return is_llama_server(words[0])


def whole_cells(tokens: int) -> int:
    return -(-tokens // _CELLS_AT_A_TIME) * _CELLS_AT_A_TIME


@dataclass(frozen=True)
class LlamaFlags:
    """The flags that bear on memory, window, slots and capabilities, by their long names."""

    values: dict[str, str]
    program: str = ""  # It is empty unless the command names llama-server itself.

    def number(self, name: str) -> int | None:
        text = self.values.get(name, "")
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else None

    def is_on(self, name: str) -> bool:
        return self.values.get(name, "").lower() in _ON

    def is_off(self, name: str) -> bool:
        return self.values.get(name, "").lower() in ("0", "off", "false", "disabled")

    def with_context(self, tokens: int) -> "LlamaFlags":
        filled = {name: str(tokens) for name, text in self.values.items() if text == CONTEXT}
        return LlamaFlags(self.values | filled, self.program)

    def words(self, names: Sequence[str]) -> Iterator[str]:
        for name in filter(self.values.__contains__, names):
            if name in _WITH_A_VALUE:
                yield from (name, self.values[name])
            elif self.is_on(name):
                yield name

    @property
    def files(self) -> list[str]:
        return [self.values[name] for name in FILE_FLAGS if name in self.values]

    @property
    def has_open_window(self) -> bool:
        """Whether the command leaves the window for Turnout to choose."""
        return self.values.get("--ctx-size") == CONTEXT and "--model" in self.values

    @property
    def slots(self) -> int:
        return self.number("--parallel") or _AUTOMATIC_SLOTS

    @property
    def pools(self) -> int:
        """How many parts `-c` is cut into. Slots that share one each have all of it."""
        return 1 if self.is_on("--kv-unified") else self.number("--parallel") or 1

    @property
    def context(self) -> int | None:
        """The tokens of all its pools together, unless it leaves them to the model."""
        each = self.number("--kv-unified-per-slot")
        is_left_open = "--ctx-size" not in self.values
        return each * self.slots if each and is_left_open else self.number("--ctx-size")

    @property
    def drafts_by_itself(self) -> bool:
        """Whether it makes a second context, for draft layers inside the model's own file."""
        return "draft-" in self.values.get("--spec-type", "") and "--model-draft" not in self.values

    @property
    def maps_its_file(self) -> bool:
        mode = self.values.get("--load-mode", "auto")
        return not self.is_on("--no-mmap") and (mode == "auto" or "mmap" in mode)

    @property
    def is_stretched(self) -> bool:
        return not self.values.keys().isdisjoint(_STRETCHING)

    def window(self, trained: int | None) -> int | None:
        """Returns the window that one request gets."""
        if tokens := self.context or trained:
            window = whole_cells(whole_cells(tokens) // self.pools)
            window = min(window, self.number("--kv-unified-per-slot") or window)
            return window if self.is_stretched else min(window, trained or window)
        return None


def read_llama_flags(words: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for variable in (each for each in (*_LONG_NAMES, *_SWITCHED_OFF_BY) if each.isupper()):
        if (value := environment.get(f"LLAMA_ARG_{variable}")) is None:
            continue
        if name := _SWITCHED_OFF_BY.get(variable):
            values[name] = "off" if value.lower() in _ON else "on"
        else:
            values[_LONG_NAMES[variable]] = value
    for word, following in zip(words, (*words[1:], ""), strict=False):
        flag = word.replace("_", "-") if word.startswith("-") else ""
        if flag in _SWITCHED_OFF_BY:
            values[_SWITCHED_OFF_BY[flag]] = "off"
        elif (name := _LONG_NAMES.get(flag)) is None:
            continue
        elif name in _SWITCHES or (name == "--flash-attn" and not following.isalnum()):
            values[name] = "on"  # In older builds, -fa takes no value.
        elif name in _ADDING_UP and name in values:
            values[name] += f",{following}"
        else:
            values[name] = following
    return values


def known_flags_among(names: Iterable[str]) -> list[str]:
    """The names come from llama.cpp's config.ini, and are flags without dashes, or variables."""
    spellings = ((n, (f"-{n}", f"--{n}", n.removeprefix("LLAMA_ARG_"))) for n in names)
    return [
        n for n, each in spellings if not (_LONG_NAMES | _SWITCHED_OFF_BY).keys().isdisjoint(each)
    ]


def llama_flags(settings: BackendSettings) -> LlamaFlags | None:
    """None unless its command starts a llama-server with one model."""
    command = settings.command or ()
    if not command or settings.engine not in ("auto", "llamacpp"):
        return None
    at = next((n for n in range(len(command)) if _starts_llama_server(command[n : n + 2])), None)
    values = read_llama_flags(command[at or 0 :], ChainMap(settings.env, os.environ))
    # A script may pass its flags on to a llama-server.
    if at is None and settings.engine == "auto":
        others = " ".join(word for word in command if not word.lower().endswith(".gguf"))
        is_another = RUNS_VLLM.search(others) or _OTHER_READERS_OF_GGUF.search(others)
        if is_another or not values.get("--model", "").lower().endswith(".gguf"):
            return None
    # With no model, the server is a router.
    if values.keys().isdisjoint(("--model", "--hf-repo", "--model-url")):
        return None
    return LlamaFlags(values, "" if at is None else command[at])


class FlagLimits(NamedTuple):
    window: int | None = None
    slots: int | None = None


def share_of_vllm(settings: BackendSettings) -> float:
    """vLLM does not start unless this share of each card is free, however small its model is."""
    text = " ".join(settings.command or ())
    if given := re.findall(r"--gpu[-_]memory[-_]utilization[ =](\d?\.?\d+)(?!\S)", text):
        return min(float(given[-1]), 1.0)
    # Its file of flags may give another share.
    return _VLLM_SHARE if _SERVES_VLLM.search(text) and "--config" not in text else 0.0


def vllm_flag_limits(settings: BackendSettings) -> FlagLimits:
    text = " ".join(settings.command or ())
    if not (RUNS_VLLM.search(text) or "vllm-openai" in text or settings.engine == "vllm"):
        return FlagLimits()

    def number(flag: str) -> int | None:
        pattern = rf"(?:^|\s)--{flag.replace('-', '[-_]')}[ =]([0-9]{{1,9}}(?:\.[0-9]+)?)([kKmM]?)"
        for amount, unit in reversed(re.findall(rf"{pattern}(?!\S)", text)):
            scale = {"": 1, "k": 1000, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[unit]
            return int(float(amount) * scale) or None
        return None

    return FlagLimits(number("max-model-len"), number("max-num-seqs"))
