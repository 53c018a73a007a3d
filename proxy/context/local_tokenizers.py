"""A model's own `tokenizer.json`, for engines that cannot count."""

import asyncio
import os
import threading
from collections.abc import Callable

from proxy.config.schema import Config
from proxy.config.values import file_path
from proxy.core.log import Hints, logger

_Encoder = Callable[[str], int]


def _load(name: str) -> _Encoder:
    from tokenizers import Tokenizer  # The package is an optional extra.

    path = file_path(name)
    path = path / "tokenizer.json" if path.is_dir() else path
    is_file = path.exists() or name.endswith(".json") or name.startswith((os.sep, ".", "~"))
    tokenizer = Tokenizer.from_file(path) if is_file else Tokenizer.from_pretrained(name)
    tokenizer.truncation = tokenizer.padding = None
    compiled = tokenizer.compile()
    return lambda text: len(compiled.encode(text, add_special_tokens=False).ids)


def _load_or_explain(name: str) -> _Encoder | str:
    try:
        return _load(name)
    except ImportError:
        problem = "install Turnout with its `tokenizers` extra"
    except Exception as error:  # The library raises plain Exception.
        problem = str(error).partition("\n")[0]
    return f"tokenizer {name} cannot be loaded ({problem}); sizes are estimated"


def tokenizer_warnings(config: Config) -> list[str]:
    return [w for w in map(_load_or_explain, config.tokenizers()) if isinstance(w, str)]


class LocalTokenizers:
    """Loads in the background. Until one is ready, or if it never is, there is no count."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._encoders: dict[str, _Encoder | None] = {}

    def load(self, name: str) -> None:
        if name not in self._encoders:
            self._encoders[name] = None
            threading.Thread(target=self._load_now, args=(name,), daemon=True).start()

    def _load_now(self, name: str) -> None:
        loaded = _load_or_explain(name)
        if isinstance(loaded, str):
            del self._encoders[name]  # The next reload tries again.
            self._hints.give(loaded)
        else:
            self._encoders[name] = loaded
            logger.info("tokenizer %s is loaded", name)

    async def count(self, name: str | None, text: str) -> int | None:
        encoder = self._encoders.get(name or "")
        if encoder is None:
            return None
        return await asyncio.to_thread(encoder, text.encode(errors="replace").decode())
