"""What is wrong with a config file, and where."""

from dataclasses import dataclass

from proxy.config.values import KeyPath
from proxy.core.log import printable


@dataclass(frozen=True)
class Problem:
    message: str
    key: KeyPath = ()
    line: int | None = None

    def describe(self, source: str) -> str:
        place = f"{source}:{self.line}" if self.line else source
        key = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in self.key).lstrip(".")
        return printable(": ".join(part for part in (place, key, self.message) if part))


class ConfigError(Exception):
    def __init__(self, source: str, problems: list[Problem]) -> None:
        self.problems = problems
        self.lines = [problem.describe(source) for problem in problems]
        super().__init__("\n".join(self.lines))
