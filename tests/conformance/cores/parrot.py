"""What stands in for a model's weights. It behaves as SmolLM2 does with `thinking.jinja`.

It repeats its previous turn. With none, it writes its answer inside the open think block and stops.
"""

import itertools
import re
import time

_SECONDS_PER_STEP = 0.01
_TURN = re.compile(r"<\|im_start\|>assistant\n(.*?)(?:<\|im_end\|>|\Z)", re.DOTALL)
_PARTS = re.compile(r"(?:<think>\s*(.*?)\s*(?:</think>\s*|\Z))?(.*)", re.DOTALL)


def first_answer(prompt):
    if "Count" in prompt:
        return ", ".join(map(str, range(1, 41)))
    return "The capital of France is Paris."


def rest_of_turn(prompt):
    *earlier, written = _TURN.findall(prompt) or [""]
    thought, answer = _PARTS.fullmatch(earlier[-1]).groups("") if earlier else ("", "")
    answer = answer or first_answer(prompt)
    if "<think>" in written and "</think>" not in written:
        return f"{thought}\n</think>\n\n{answer}" if earlier else answer
    return answer.removeprefix(_PARTS.fullmatch(written)[2])


def tokens_after(prompt_ids, tokenizer):
    """Endless, for a request that ignores the end of the text."""
    text = rest_of_turn(tokenizer.decode(prompt_ids))
    return itertools.cycle([*tokenizer.encode(text), tokenizer.eos_token_id])


def take_a_step():
    time.sleep(_SECONDS_PER_STEP)
