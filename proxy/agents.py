"""How each agent is pointed at Turnout for one run. Nothing here reads this machine."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.core.log import printable

KEY_VARIABLE = "TURNOUT_KEY"
_HERMES_INSISTS_ON = 64_000
_LONGEST_OUTPUT = 32_000


@dataclass(frozen=True)
class Connection:
    url: str
    key: str
    model: str
    window: int | None
    sees: bool

    @property
    def output(self) -> int | None:
        """Agents compact early enough to leave this much room."""
        return self.window and min(self.window // 4, _LONGEST_OUTPUT)


@dataclass(frozen=True)
class Settings:
    variables: dict[str, str]
    arguments: list[str] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    title: str
    installing: str
    first_prompt: int  # Its instructions and tools take about this many tokens.
    settings: Callable[[Connection, Path], Settings]  # The path is a folder for this run's files.

    @property
    def least_window(self) -> int:
        return self.first_prompt + 4096


def _known(values: Json) -> Json:
    return {key: each for key, each in values.items() if each is not None}


def _hermes(to: Connection, folder: Path) -> Settings:
    """A managed folder is laid over the user's own config, and is never saved into it."""
    model = {
        "provider": "custom",
        "base_url": f"{to.url}/v1",
        "default": to.model,
        "api_key": f"${{{KEY_VARIABLE}}}",
        # With a shorter window, it learns the real one from the first overflow.
        "context_length": to.window and max(to.window, _HERMES_INSISTS_ON),
        "max_tokens": to.output,
    }
    config = {"model": _known(model) | {"api_mode": "chat_completions"}}
    text = json.dumps(config, indent=2, ensure_ascii=False)
    return Settings({"HERMES_MANAGED_DIR": str(folder)}, files={folder / "config.yaml": text})


def _claude(to: Connection, folder: Path) -> Settings:
    built_in = (f"ANTHROPIC_DEFAULT_{each}_MODEL" for each in ("OPUS", "SONNET", "HAIKU", "FABLE"))
    names = ("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL")
    clouds = (f"CLAUDE_CODE_USE_{each}" for each in ("BEDROCK", "VERTEX", "FOUNDRY"))
    given = {
        "ANTHROPIC_BASE_URL": to.url,
        "ANTHROPIC_AUTH_TOKEN": to.key,
        **dict.fromkeys((*names, *built_in), to.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": to.window,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": to.output,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        **dict.fromkeys(("ANTHROPIC_API_KEY", *clouds), ""),
    }
    variables = {name: str(each) for name, each in _known(given).items()}
    # The `env` of the user's own settings would overrule mere variables.
    file = folder / "settings.json"
    text = json.dumps({"env": variables, "model": to.model}, indent=2)
    return Settings(variables, ["--settings", str(file)], {file: text})


def _codex(to: Connection, folder: Path) -> Settings:
    provider = {"name": "Turnout", "base_url": f"{to.url}/v1", "env_key": KEY_VARIABLE}
    given = {
        **dict.fromkeys(("model", "review_model"), to.model),
        "model_provider": "turnout",
        "model_context_window": to.window,
        **{f"model_providers.turnout.{key}": each for key, each in provider.items()},
        "model_providers.turnout.wire_api": "responses",
    }
    pairs = (f"{key}={jsonio.dumps(each).decode()}" for key, each in _known(given).items())
    return Settings({}, [word for pair in pairs for word in ("-c", pair)])


def _opencode(to: Connection, folder: Path) -> Settings:
    model: Json = {"limit": {"context": to.window, "output": to.output}} if to.window else {}
    if to.sees:
        model |= {
            "attachment": True,
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
    provider = {
        "name": "Turnout",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {to.model: model},
    }
    chosen = dict.fromkeys(("model", "small_model"), f"turnout/{to.model}")
    config = {"provider": {"turnout": provider}, **chosen}
    return Settings({"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


AGENTS = {
    "hermes": Agent("Hermes", "pipx install hermes-agent", 16_000, _hermes),
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", 14_000, _claude),
    "codex": Agent("Codex", "npm install -g @openai/codex", 10_000, _codex),
    "opencode": Agent("OpenCode", "npm install -g opencode-ai", 8_000, _opencode),
}


def shell_lines(
    name: str, key: str, settings: Settings, arguments: tuple[str, ...]
) -> Iterator[str]:
    """Gives what a user would type to run the agent with these settings."""
    for file, text in settings.files.items():
        yield f"(umask 077; mkdir -p {file.parent}; cat > {file}) <<'END'"
        yield from map(printable, text.splitlines())
        yield "END"
    for variable, value in ({KEY_VARIABLE: key} | settings.variables).items():
        yield printable(f"export {variable}={shlex.quote(value)}")
    yield printable(shlex.join([name, *settings.arguments, *arguments]))
