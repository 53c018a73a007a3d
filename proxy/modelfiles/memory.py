"""How much memory a llama-server takes for a model, worked out from its header and the flags."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from proxy.config.flags import FILE_FLAGS, LlamaFlags, whole_cells
from proxy.modelfiles.headers import Header, Unusable

BYTES_FOR_32_VALUES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
# Every n-th layer sees the whole context. llama.cpp has these in its code, not in the header.
_FULL_LAYER_EVERY = {
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "olmo2": 4,
    "llama4": 4,
}
_FIXED_SLIDING_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_FIXED_ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4}
_GEMMA3N_LAYERS_WITH_CACHE = 20
_BATCH = 2048
_MICRO_BATCH = 512
_FLOAT = 4
_PROJECTOR_BUFFERS = 512 << 20  # This is a guess, since they depend on the size of its images.
_UNKNOWN_TRAINED_WINDOW = 4096
# This is a guess at what a process takes on a card beyond its own buffers.
DRIVERS_SHARE = 512 << 20
SHORTEST_WINDOW = 4096
USEFUL_WINDOW = 16384
AGENTS_WINDOW = 65536  # Hermes wants this much, and the other agents work well with it.
_LONGEST_WINDOW = 1 << 24


@dataclass(frozen=True)
class Room:
    """The bytes that one model may take."""

    cards: tuple[int, ...]  # These are of one vendor, the largest first.
    main_memory: int

    @property
    def size(self) -> int:
        return sum(self.cards) if self.cards else self.main_memory


class Footprint(NamedTuple):
    """What a server takes, in bytes, over all of its cards."""

    weights: int
    kv: int
    buffers: int

    @property
    def total(self) -> int:
        return sum(self)


def _cells(header: Header, flags: LlamaFlags) -> int:
    """Returns how many cells each pool of the cache has."""
    tokens = flags.context or header.trained_window or _UNKNOWN_TRAINED_WINDOW
    return whole_cells(whole_cells(tokens) // flags.pools)


def _micro_batch(flags: LlamaFlags) -> int:
    return min(
        flags.number("--ubatch-size") or _MICRO_BATCH, flags.number("--batch-size") or _BATCH
    )


def _sliding_window(header: Header) -> int:
    fixed = _FIXED_SLIDING_WINDOWS.get(header.architecture, 0)
    is_told = header.get("attention.sliding_window") is not None
    return header.number("attention.sliding_window") if is_told else fixed


def _sliding_layers(header: Header) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if not _sliding_window(header):
        return [False] * header.layers
    if isinstance(header.get(key), list):
        return list(map(bool, header.by_layer(key)))
    every = header.number(key) or _FULL_LAYER_EVERY.get(header.architecture, 1)
    return [(layer + 1) % every != 0 for layer in range(header.layers)]


def _heads_with_cache(header: Header) -> list[int]:
    """Gives each layer's heads, without the last layers if they have no cache of their own."""
    heads = header.by_layer("attention.head_count_kv", header.number("attention.head_count"))
    fixed = _FIXED_ATTENTION_INTERVALS.get(header.architecture, 1)
    every = header.number("full_attention_interval") or fixed
    without = header.number("attention.shared_kv_layers") + header.number("nextn_predict_layers")
    own = _GEMMA3N_LAYERS_WITH_CACHE if header.architecture == "gemma3n" else len(heads) - without
    return [0 if (layer + 1) % every else n for layer, n in enumerate(heads[: max(own, 0)])]


def _bytes_of_a_cell(header: Header, flags: LlamaFlags, heads: int, is_sliding: bool) -> float:
    for_key, for_value = (
        BYTES_FOR_32_VALUES.get(flags.values.get(f"--cache-type-{each}", ""), 64) / 32
        for each in "kv"
    )
    if header.number("attention.key_length_mla"):
        latent = header.number("attention.kv_lora_rank") + header.number("rope.dimension_count")
        return latent * for_key
    usual = header.number("embedding_length") // (header.number("attention.head_count") or 1)
    key, value = (
        (is_sliding and header.number(f"{name}_swa")) or header.number(name) or usual
        for name in ("attention.key_length", "attention.value_length")
    )
    return heads * (key * for_key + value * for_value)


def _recurrent_state(header: Header) -> int:
    """Returns the size of the state of one layer in one slot."""
    kernel, inner, groups, state = (
        header.number(f"ssm.{name}")
        for name in ("conv_kernel", "inner_size", "group_count", "state_size")
    )
    return _FLOAT * (max(kernel - 1, 0) * (inner + 2 * groups * state) + state * inner)


def grows_with_slots(header: Header) -> bool:
    return bool(_recurrent_state(header)) or any(_sliding_layers(header))


def _kv(header: Header, flags: LlamaFlags) -> int:
    if header.is_encoder:
        return 0
    full = short = _cells(header, flags)
    if not flags.is_on("--swa-full"):
        reach = _sliding_window(header) * flags.slots // flags.pools
        short = min(whole_cells(reach + _micro_batch(flags)), full)
    heads = _heads_with_cache(header)
    layers = Counter(zip(heads, _sliding_layers(header), strict=False))
    attention = sum(
        count * (short if is_sliding else full) * _bytes_of_a_cell(header, flags, n, is_sliding)
        for (n, is_sliding), count in layers.items()
        if n
    )
    recurrent = heads.count(0) or len(heads)  # Some models have both kinds in every layer.
    return int(attention * flags.pools) + recurrent * flags.slots * _recurrent_state(header)


def _buffers(header: Header, flags: LlamaFlags) -> int:
    """One buffer serves every step in turn, so it is as large as the largest of them."""
    cells = _cells(header, flags)
    width = header.number("embedding_length")
    output = 0 if header.is_encoder else header.vocabulary + 2 * width
    attention = 1.5 * cells  # This is the mask, which is kept in two precisions.
    if flags.is_off("--flash-attn"):
        attention = cells * (1 + header.number("attention.head_count"))
    layer = attention + 4 * width + 3 * header.number("feed_forward_length")
    return int(_FLOAT * min(_micro_batch(flags), cells * flags.pools) * max(output, layer))


def _own_draft(header: Header, flags: LlamaFlags) -> Footprint:
    """The second context: a cache for the draft layers, and a buffer like the first."""
    heads = header.number("attention.head_count_kv") or header.number("attention.head_count")
    cells = _cells(header, flags) * flags.pools * (header.number("nextn_predict_layers") or 1)
    # The draft's cache has types of its own, which are f16 unless they are set.
    cache = cells * _bytes_of_a_cell(header, LlamaFlags({}), heads, is_sliding=False)
    return Footprint(0, int(cache), _buffers(header, flags))


def from_header(header: Header, flags: LlamaFlags, *, on_cards: bool) -> Footprint:
    """Estimates what goes to the cards, or else the whole footprint."""
    weights = header.size
    kv = _kv(header, flags)
    buffers = _buffers(header, flags)
    if not on_cards:
        return Footprint(weights, kv, buffers)
    layers = max(header.layers, 1)
    offloaded = flags.number("--n-gpu-layers")
    in_main_memory = layers if flags.is_on("--cpu-moe") else flags.number("--n-cpu-moe") or 0
    weights -= header.experts * min(in_main_memory, layers) // layers
    weights -= header.feed_forward * min(flags.number("--n-cpu-ffn") or 0, layers) // layers
    weights -= header.host_only
    buffers += (flags.number("--moe-cache-mib") or 0) << 20
    share = 1 if offloaded is None else min(offloaded / layers, 1)
    kv = 0 if flags.is_on("--no-kv-offload") else kv
    return Footprint(int(weights * share), int(kv * share), buffers)


@dataclass(frozen=True, eq=False)
class VramEstimator:
    """Estimates the memory of one command, at any window."""

    flags: LlamaFlags
    model: Header
    projector: Header | None = None
    draft: Header | None = None
    on_cards: bool = True
    corrections: tuple[float, ...] | None = None  # They correct the figures of the model itself.
    repacked: int = 0  # A CPU keeps a second copy of these weights, in the order that suits it.

    @classmethod
    def of(
        cls, flags: LlamaFlags | None, headers: Mapping[str, Header | Unusable], *, on_cards: bool
    ) -> "VramEstimator | None":
        if flags is None:
            return None
        found = (headers.get(flags.values.get(each, "")) for each in FILE_FLAGS)
        model, projector, draft = (each if isinstance(each, Header) else None for each in found)
        return cls(flags, model, projector, draft, on_cards) if model else None

    def corrected_by(self, exact: Footprint, context: int, repacked: int) -> "VramEstimator":
        """`exact` is what llama.cpp itself reckons for the model at that `{context}`."""
        ours = from_header(self.model, self.flags.with_context(context), on_cards=self.on_cards)
        ratios = (theirs / own if own else 1 for theirs, own in zip(exact, ours, strict=True))
        return replace(self, corrections=tuple(ratios), repacked=repacked)

    @property
    def is_sound(self) -> bool:
        """The header cannot tell which tensors a pattern of `-ot` moves."""
        return self.corrections is not None or "--override-tensor" not in self.flags.values

    def at(self, context: int = 0) -> Footprint:
        """`context` fills in `{context}`, if the command has that."""
        if context not in self._known:
            self._known[context] = self._worked_out(context)
        return self._known[context]

    @cached_property
    def _known(self) -> dict[int, Footprint]:
        return {}

    def _worked_out(self, context: int) -> Footprint:
        flags = self.flags.with_context(context)
        own = from_header(self.model, flags, on_cards=self.on_cards)
        ratios = self.corrections or (1, 1, 1)
        parts = [[round(each * ratio) for each, ratio in zip(own, ratios, strict=True)]]
        parts.append([0, 0, self.repacked])
        if self.projector and not (self.on_cards and flags.is_on("--no-mmproj-offload")):
            parts.append([self.projector.size, 0, _PROJECTOR_BUFFERS])
        if flags.drafts_by_itself:
            parts.append(list(_own_draft(self.model, flags)))
        if self.draft and self.draft.number("nextn_predict_layers"):
            # Its header describes the whole model, of which it has only the last layers.
            parts += [[self.draft.size, 0, 0], list(_own_draft(self.draft, flags))]
        elif self.draft:
            parts.append(list(from_header(self.draft, flags, on_cards=False)))
        return Footprint(*map(sum, zip(*parts, strict=True)))

    def largest_context(self, room: int, longest_window: int | None = None) -> int | None:
        """The `-c` of the largest round window that fits, if any useful one does."""
        room += self.repacked  # The system can drop the file's pages of those.
        longest = self.longest_window(longest_window)
        windows = [*range(SHORTEST_WINDOW, longest, SHORTEST_WINDOW), longest]
        pools = self.flags.pools
        fitting = bisect_right(windows, room, key=lambda window: self.at(window * pools).total)
        return windows[fitting - 1] * pools if fitting else None

    def longest_window(self, limit: int | None = None) -> int:
        trained = min(self.model.trained_window or _UNKNOWN_TRAINED_WINDOW, _LONGEST_WINDOW)
        return min(trained, limit or trained)
