"""How each family of models marks its reasoning in plain text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Markers:
    opens: tuple[str, ...]
    closes: tuple[str, ...]
    # These end the reasoning too, but belong to what follows it.
    interrupts: tuple[str, ...] = ()
    # A wrapper around the answer, which is dropped.
    answer_opens: tuple[str, ...] = ()
    answer_closes: tuple[str, ...] = ()
    # Ordinary words, which count only as the very first text of a reply.
    prose: bool = False

    # Tuples of these key a cache that every reply looks in. An equal copy only misses it.
    __hash__ = object.__hash__

    def __deepcopy__(self, memo: object) -> "Markers":
        return self


def _harmony_headers(*channels: str) -> tuple[str, ...]:
    return tuple(
        f"{start}<|channel|>{channel}<|message|>"
        for channel in channels
        for start in ("", "<|start|>assistant")
    )


THINK = Markers(("<think>",), ("</think>",), interrupts=("<|tool_calls_section_begin|>",))
_HARMONY = Markers(
    _harmony_headers("analysis"),
    ("<|end|>",),
    answer_opens=_harmony_headers(
        "final", "final <|constrain|>json", "final <|constrain|>JSON", "commentary"
    ),
    answer_closes=("<|return|>", "<|end|>"),
)
_MISTRAL = Markers(("[THINK]",), ("[/THINK]",))
_GEMMA = Markers(("<|channel>thought",), ("<channel|>",), interrupts=("<|tool_call>",))
_KIMI_EARLY = Markers(("◁think▷",), ("◁/think▷",))
_KIMI_K3 = Markers(
    ("<|open|>think<|sep|>",),
    ("<|close|>think<|sep|>",),
    answer_opens=("<|open|>response<|sep|>",),
    answer_closes=("<|close|>response<|sep|>",),
)
_SEED = Markers(("<seed:think>",), ("</seed:think>",))
_MINIMAX_M3 = Markers(("<mm:think>",), ("</mm:think>",))
_COHERE = Markers(
    ("<|START_THINKING|>",),
    ("<|END_THINKING|>",),
    answer_opens=("<|START_RESPONSE|>", "<|START_TEXT|>"),
    answer_closes=("<|END_RESPONSE|>", "<|END_TEXT|>"),
)
_APERTUS = Markers(("<|inner_prefix|>",), ("<|inner_suffix|>",))

# These can be mistaken for an answer, so they apply only when the config names them.
_HARMONY_STRIPPED = Markers(("analysis",), ("assistantfinal",), prose=True)
_GRANITE = Markers(
    ("Here is my thought process:", "Here's my thought process:"),
    ("Here is my response:", "Here's my response:"),
    prose=True,
)
_HUNYUAN = Markers(THINK.opens, THINK.closes, (), ("<answer>",), ("</answer>",))
_ERNIE = Markers(THINK.opens, THINK.closes, (), ("<response>",), ("</response>",))

FAMILIES: dict[str, tuple[Markers, ...]] = {
    "auto": (
        *(THINK, _HARMONY, _MISTRAL, _GEMMA, _KIMI_EARLY),
        *(_KIMI_K3, _SEED, _MINIMAX_M3, _COHERE, _APERTUS),
    ),
    "none": (),
    **dict.fromkeys(("think", "deepseek", "qwen", "glm", "nemotron"), (THINK,)),
    **dict.fromkeys(("kimi-k2", "minimax-m2", "hunyuan-v3"), (THINK,)),
    **dict.fromkeys(("harmony", "gpt-oss"), (_HARMONY, _HARMONY_STRIPPED)),
    "mistral": (_MISTRAL,),
    "gemma": (_GEMMA,),
    "kimi": (_KIMI_EARLY,),
    "kimi-k3": (_KIMI_K3,),
    "seed": (_SEED,),
    "minimax-m3": (_MINIMAX_M3,),
    "cohere": (_COHERE,),
    "granite": (_GRANITE,),
    "hunyuan": (_HUNYUAN,),
    "ernie": (_ERNIE,),
    "apertus": (_APERTUS,),
}
