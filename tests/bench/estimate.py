"""The error of the token estimate against real tokenizers, before and after it has learnt."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from proxy.context.estimate import TokenEstimator, measure
from tests.support.wire import WIRE

TOKENIZERS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "FacebookAI/xlm-roberta-base",
)
SAMPLES = 3
TEXTS = {
    "English": " ".join(topics["execmodel"].split() + topics["objects"].split()),
    "Chinese": Path(__file__).with_name("chinese.txt").read_text(),
    "Code": Path(argparse.__file__).read_text(),
    "JSON": "\n".join(
        path.read_text().partition("\n\n")[2]
        for name in ("props", "slots", "models", "tool_call", "responses", "messages")
        for path in WIRE.glob(f"*/{name}.response.http")
    ),
}


def main():
    print(f"| Tokenizer | {' | '.join(TEXTS)} |\n|---{'|---' * len(TEXTS)}|")
    for name in TOKENIZERS:
        tokenizer = Tokenizer.from_pretrained(name).compile()
        cells = []
        for text in TEXTS.values():
            # It learns from the first half, and is judged on the second.
            half, estimator = len(text) // 2, TokenEstimator()
            step, unseen = half // SAMPLES, text[half:]
            actual = len(tokenizer.encode(unseen, add_special_tokens=False).ids)
            before = estimator.tokens(measure(unseen)) / actual - 1
            for sample in (text[: step * (n + 1)] for n in range(SAMPLES)):
                estimator.learn(
                    measure(sample), len(tokenizer.encode(sample, add_special_tokens=False).ids)
                )
            cells.append(
                f"{before:+.0%}, then {estimator.tokens(measure(unseen)) / actual - 1:+.0%}"
            )
        print(f"| {name} | {' | '.join(cells)} |")


main()
