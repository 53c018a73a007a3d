"""An engine whose replies take the time that its speed, its load and its cache imply."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field

BYTES_PER_TOKEN, BLOCK = 4, 32  # it caches whole blocks of tokens
CHUNK = 2048  # the most prompt tokens that one step reads


def text_of(messages):
    return "".join(f"<{message['role']}>{message['content']}" for message in messages)


def _blocks(text):
    size, chain, blocks = BYTES_PER_TOKEN * BLOCK, 0, []
    for start in range(0, len(text) - size + 1, size):
        blocks.append(chain := hash((chain, text[start : start + size])))
    return blocks


class KeepsConversations:
    """As llama.cpp does."""

    def __init__(self, count):
        self.kept = deque(maxlen=count)

    def use(self, blocks):
        own = set(blocks)
        best = max(self.kept, key=lambda other: len(own & other), default=set())
        shared = len(own & best)
        if best and shared >= len(best) - 1:
            self.kept.remove(best)
        self.kept.append(own)
        return shared * BLOCK


class KeepsTokens:
    """As vLLM and SGLang do."""

    def __init__(self, tokens):
        self.capacity, self.kept = tokens // BLOCK, OrderedDict()

    def use(self, blocks):
        shared = next((n for n, block in enumerate(blocks) if block not in self.kept), len(blocks))
        for block in reversed(blocks):
            self.kept[block] = None
            self.kept.move_to_end(block)
        while len(self.kept) > self.capacity:
            self.kept.popitem(last=False)
        return shared * BLOCK


@dataclass(eq=False)
class Generation:
    blocks: list
    prompt: int
    output: int
    cached: int = 0
    unread: int = 0
    written: int = 0
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class TimedEngine:
    """Each step reads a chunk of the oldest prompt, and writes a token of every other reply."""

    prefill: float = 4000  # tokens a second
    decode: float = 200
    slots: int = 1
    conversations: int = 3
    cache_tokens: int | None = None  # in place of `conversations`
    crowding: float = 0.04  # how much longer a step takes for each further reply
    tells_slots: bool = True
    tells_cached: bool = True

    def __post_init__(self):
        by_tokens = self.cache_tokens is not None
        self.cache = (
            KeepsTokens(self.cache_tokens) if by_tokens else KeepsConversations(self.conversations)
        )
        self.waiting, self.running, self._stepping = deque(), [], None
        self.prompt_tokens = self.cached_tokens = self.requests = 0

    def start(self, messages, output):
        text = text_of(messages)
        self.waiting.append(each := Generation(_blocks(text), len(text) // BYTES_PER_TOKEN, output))
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        return each

    async def _run(self):
        now = asyncio.get_running_loop().time
        due = now()
        while self.waiting or self.running:
            while self.waiting and len(self.running) < self.slots:
                self._admit(self.waiting.popleft())
            writing, budget = [each for each in self.running if not each.unread], CHUNK
            for each in self.running:
                read = min(each.unread, budget)
                each.unread, budget = each.unread - read, budget - read
            due += (CHUNK - budget) / self.prefill
            due += (1 + self.crowding * (len(writing) - 1)) / self.decode if writing else 0
            if due > now():
                await asyncio.sleep(due - now())
            for each in writing:
                each.written += 1
                each.begun.set()
                if each.written >= each.output:
                    self.running.remove(each)
                    each.ended.set()

    def _admit(self, each):
        each.cached = self.cache.use(each.blocks)
        each.unread = each.prompt - each.cached
        self.running.append(each)
        self.requests += 1
        self.prompt_tokens += each.prompt
        self.cached_tokens += each.cached
