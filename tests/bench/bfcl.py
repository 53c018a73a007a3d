"""Cases of the Berkeley Function Calling Leaderboard, read from its package and judged by it.

Its `live` sets are never read, so that they can test what was not tuned on them.
"""

import json
import random
import sys
from functools import cache
from itertools import chain, islice
from types import SimpleNamespace
from typing import NamedTuple

from tests.support.engines import installed

NO_CALL = "irrelevance"
SETS = ("simple_python", "multiple", "parallel", "parallel_multiple", NO_CALL)
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


class Case(NamedTuple):
    id: str
    set: str
    messages: list
    functions: list  # in the leaderboard's own spelling
    answers: list | None

    @property
    def tools(self):
        """As the leaderboard gives them to OpenAI's API, which allows no dots in a name."""
        return [
            {
                "type": "function",
                "function": _as_json_schema(each) | {"name": each["name"].replace(".", "_")},
            }
            for each in self.functions
        ]

    def is_met_by(self, calls):
        if self.answers is None or not calls:
            return self.answers is None and not calls
        if not all(isinstance(arguments, dict) for _, arguments in calls):
            return False
        written = [{name: arguments} for name, arguments in calls]
        return _checker()(self.functions, written, self.answers, self.set)


def _as_json_schema(value):
    if not isinstance(value, dict):
        return value
    return {
        key: _TYPES.get(each, each)
        if key == "type" and type(each) is str
        else _as_json_schema(each)
        for key, each in value.items()
    }


@cache
def _checker():
    sys.path.append(str(installed("bfcl")))
    # The real table of models imports every provider's SDK, and the checker reads one flag of it.
    models = {"any": SimpleNamespace(underscore_to_dot=True)}
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def check(functions, calls, answers, name):
        return ast_checker(functions, calls, answers, Language.PYTHON, name, "any")["valid"]

    return check


def _entries(path):
    return list(map(json.loads, installed(f"bfcl/bfcl_eval/data/{path}").read_text().splitlines()))


def _shuffled(name):
    file = f"BFCL_v4_{name}.json"
    known = [] if name == NO_CALL else _entries(f"possible_answer/{file}")
    answers = {each["id"]: each["ground_truth"] for each in known}
    entries = _entries(file)
    random.Random(1).shuffle(entries)
    return [
        Case(each["id"], name, each["question"][0], each["function"], answers.get(each["id"]))
        for each in entries
    ]


def cases(count):
    """It takes from each set in turn, so a longer list begins as a shorter one does."""
    return list(islice(chain.from_iterable(zip(*map(_shuffled, SETS), strict=False)), count))
