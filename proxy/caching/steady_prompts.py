"""Learning which lines of a system prompt vary, so that they can follow the tools."""

import asyncio
from dataclasses import dataclass
from difflib import SequenceMatcher

from proxy.caching.opening import Opening
from proxy.chat.repairs.messages import Messages, is_text
from proxy.core.recent import Recent

_MOST_LINES = 3000
_AGENTS_OF_A_CLIENT = 8
_REMEMBERED_CLIENTS = 256
_REMEMBERED_CONVERSATIONS = 4096
_SHORTEST_STEADY = 200  # Prompts that share fewer characters are not taken for one agent's.


def _in_common(steady: list[int], lines: list[int]) -> list[int]:
    """Returns the numbers of the lines that are steady."""
    blocks = SequenceMatcher(None, steady, lines).get_matching_blocks()
    return [number for _, start, size in blocks for number in range(start, start + size)]


@dataclass(eq=False, slots=True)
class _Agent:
    steady: list[int]  # These are the hashes of the lines that all of its prompts have had.
    size: int

    def share_in(self, sizes: dict[int, int]) -> float:
        shared = sum(sizes.get(line, 0) for line in self.steady)
        return shared / self.size if shared >= _SHORTEST_STEADY else 0


class SteadyPrompts:
    """Owns which lines of each agent's prompt have never varied, as hashes.

    A conversation keeps the layout that it began with, since a new one would lose its cache.
    """

    def __init__(self) -> None:
        self._agents: Recent[object, list[_Agent]] = Recent(_REMEMBERED_CLIENTS)
        self._layouts: Recent[object, frozenset[int]] = Recent(_REMEMBERED_CONVERSATIONS)

    async def steadied(self, owner: object, messages: Messages) -> tuple[Messages, int]:
        """Also returns how many lines were moved. Each owner's prompts are learned apart."""
        opening = Opening.of(messages)
        if opening is None or sum(text.count("\n") for text in opening.texts) > _MOST_LINES:
            return messages, 0
        words = (part["text"] for part in opening.words if is_text(part))
        key = owner, hash((*opening.texts, *opening.reminders, *words))
        if (varying := self._layouts.get(key)) is None:
            varying = await self._learn(owner, opening.lines())
            self._layouts.put(key, varying)
        if not varying and not opening.texts[-1]:
            return messages, 0
        return [*opening.rearranged(varying), *messages[len(opening.system) + 1 :]], len(varying)

    async def _learn(self, owner: object, lines: list[str]) -> frozenset[int]:
        hashes = list(map(hash, lines))
        sizes = dict(zip(hashes, map(len, lines), strict=True))
        agents = self._agents.get(owner) or []
        agent = max(agents, key=lambda each: each.share_in(sizes), default=None)
        if agent is None or agent.share_in(sizes) < 1 / 2:
            agent = _Agent(hashes, 0)
        others = [each for each in agents if each is not agent]
        self._agents.put(owner, [agent, *others][:_AGENTS_OF_A_CLIENT])
        steady = list(range(len(lines)))
        if agent.steady != hashes:
            steady = await asyncio.to_thread(_in_common, agent.steady, hashes)
        agent.steady = [hashes[number] for number in steady]
        agent.size = sum(len(lines[number]) for number in steady)
        return frozenset(range(len(lines))).difference(steady)
