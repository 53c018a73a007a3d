"""From llama-swap's settings to Turnout's, with a list of what has no counterpart."""

import re
from collections.abc import Iterable
from functools import reduce
from typing import Any

from pydantic import ValidationError

from proxy.cli.llama_swap.groups import from_groups, from_matrix
from proxy.cli.llama_swap.macros import expanded
from proxy.config.commands import without_comments
from proxy.config.cross_checks import check_references
from proxy.config.flags import llama_flags, vllm_flag_limits
from proxy.config.schema import BackendSettings, Config
from proxy.config.section import merged
from proxy.config.values import parse_address, parse_duration
from proxy.core.jsonio import Json, as_object

_CARRIED = {
    *("models", "macros", "groups", "matrix", "routing", "hooks", "peers", "apiKeys"),
    *("healthCheckTimeout", "globalTTL", "logLevel", "startPort", "includeAliasesInList"),
    "listen",
}
_CARRIED_OF_A_MODEL = {
    *("cmd", "cmdStop", "proxy", "ttl", "env", "aliases", "useModelName"),
    *("concurrencyLimit", "filters", "macros", "healthCheckTimeout"),
}
_CARRIED_FILTERS = {"stripParams", "strip_params", "setParams", "setParamsByID"}
_INSTEAD = {
    "checkEndpoint": "a server is ready when it answers /v1/models",
    "unlisted": "every model is listed; a client's `models` hides the others from it",
    "profiles": "Turnout's own `profiles` can change any backend or model",
    "selectors": "an entry under `models` can have several `backends` and a `strategy`",
}
_DEFAULT_PROXY = re.compile(r"http://(?:localhost|127\.0\.0\.1):\{port\}/?")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _lines(command: object) -> str:
    lines = [line.rstrip().removesuffix("\\").strip() for line in str(command).split("\n")]
    return "\n".join(filter(None, lines))


class Conversion:
    """Builds a Turnout config from a llama-swap one, and notes whatever does not carry over."""

    def __init__(self, source: Json) -> None:
        self._source = source
        self._macros = as_object(source.get("macros"))
        self.lost: list[str] = []
        self.backends: Json = {}
        self.models: Json = {}
        self.clients: Json = {}
        self.top: Json = {"discover": False}
        self._lose(source, _CARRIED, "")
        for name, model in as_object(source.get("models")).items():
            self._try(f"models.{name}", self._model, name, as_object(model))
        self._try("groups", self._groups)
        self._try("hooks", self._hooks)
        for name, peer in as_object(source.get("peers")).items():
            self._try(f"peers.{name}", self._peer, name, as_object(peer))
        for number, key in enumerate(_listed(expanded(source.get("apiKeys"), self._macros)), 1):
            self.clients[f"key-{number}"] = {"api_key": str(key)}
        self._try("healthCheckTimeout", self._start_timeout)
        self._try("listen", self._listen)
        if source.get("logLevel") in ("debug", "warn", "error"):
            self.top["log"] = source["logLevel"]

    def _try(self, place: str, convert: Any, *arguments: object) -> None:
        try:
            convert(*arguments)
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
            self.lost.append(f"{place} was left out: {why}")
        except ValueError as error:
            self.lost.append(f"{place} was left out: {error}")

    def _lose(self, section: Json, carried: Iterable[str], place: str) -> None:
        for key, value in section.items():
            if key not in carried and value and (key, value) != ("checkEndpoint", "/health"):
                self.lost.append(f"{place}{key}: {_INSTEAD.get(key, 'it was not converted')}")

    def _model(self, name: str, model: Json) -> None:
        macros = (
            self._macros | as_object(model.get("macros")) | {"MODEL_ID": name, "PORT": "{port}"}
        )
        place = f"models.{name}."
        self._lose(model, _CARRIED_OF_A_MODEL, place)
        if "${PID}" in str(model.get("cmdStop")):
            self.lost.append(f"{place}cmdStop: it uses ${{PID}}; Turnout sends SIGTERM instead")
            model = model | {"cmdStop": None}
        model = expanded({key: model.get(key) for key in _CARRIED_OF_A_MODEL - {"macros"}}, macros)
        if not model["cmd"]:
            raise ValueError("it has no `cmd`")
        ttl = (
            model["ttl"] if model["ttl"] not in (None, -1, "-1") else self._source.get("globalTTL")
        )
        backend = {
            "command": _lines(model["cmd"]),
            "stop_command": model["cmdStop"] and _lines(model["cmdStop"]),
            "url": None if _DEFAULT_PROXY.fullmatch(str(model["proxy"])) else model["proxy"],
            "env": dict(str(each).partition("=")[::2] for each in _listed(model["env"])),
            "idle_stop": ttl and f"{ttl}s",
            "timeouts": _start_timeout(model["healthCheckTimeout"]),
        }
        self._add_backend(name, backend)
        if limit := model["concurrencyLimit"]:
            self._limit_slots(name, limit)
        renamed = model["useModelName"] and {"backend": name, "model": str(model["useModelName"])}
        aliases = [str(as_object(each).get("id", each)) for each in _listed(model["aliases"])]
        self._add_names(name, renamed or name, aliases, as_object(model["filters"]), place)

    def _limit_slots(self, name: str, limit: Any) -> None:
        """llama-swap's limit is only where it refuses, and may be far above the slots."""
        backend = self.backends[name]
        settings = BackendSettings.model_validate(
            {
                "command": without_comments(backend["command"]),
                "env": backend.get("env"),
                "slots": limit,
            }
        )
        flags = llama_flags(settings)
        own = flags.slots if flags else vllm_flag_limits(settings).slots
        if own and settings.slots and settings.slots >= own:
            self.lost.append(
                f"models.{name}.concurrencyLimit: its server has {own} slots, and further requests "
                "wait in Turnout's queue"
            )
        else:
            backend["slots"] = limit

    def _add_backend(self, name: str, settings: Json) -> None:
        settings = {key: value for key, value in settings.items() if value}
        commands = {key: without_comments(settings[key]) for key in settings if "command" in key}
        # A variable need not be set yet, and may stand for any part of an address.
        address = (
            {"url": "http://host"} if "${" in str(settings.get("url")) and not commands else {}
        )
        alone = Config.model_validate({"backends": {name: settings | commands | address}})
        if problem := next(check_references(alone), None):
            raise ValueError(problem.message)
        self.backends[name] = settings

    def _add_names(
        self, name: str, entry: object, aliases: list[str], filters: Json, place: str
    ) -> None:
        """A name that has parameters of its own becomes a model on the same backend."""
        self._lose(filters, _CARRIED_FILTERS, f"{place}filters.")
        stripped = str(filters.get("stripParams") or filters.get("strip_params") or "").split(",")
        nulls = (_nested(each.strip(), None) for each in stripped if each.strip())
        for_all = as_object(filters.get("setParams"))
        shared = reduce(merged, [*nulls, _parameters(for_all)], Json())
        by_name = as_object(filters.get("setParamsByID"))
        for each in dict.fromkeys((name, *by_name)):
            overrides = merged(shared, _parameters(by_name.get(each)))
            defaults = merged(_parameters(for_all, "?"), _parameters(by_name.get(each), "?"))
            overrides.pop("model", None)
            overrides, defaults = _with_defaults_for_the_stripped(overrides, defaults)
            others = [alias for alias in aliases if alias not in by_name and alias != name]
            model: Json = {"backends": [entry], "aliases": others if each == name else None}
            model |= {"defaults": defaults, "overrides": overrides}
            self.models[each] = {key: value for key, value in model.items() if value}

    def _start_timeout(self) -> None:
        if timeouts := _start_timeout(self._source.get("healthCheckTimeout")):
            self.top["timeouts"] = timeouts

    def _listen(self) -> None:
        """With no host, llama-swap listens everywhere. Turnout does that only when told to."""
        if address := str(self._source.get("listen") or ""):
            if address.startswith(":") or address.isdecimal():
                address = f"127.0.0.1:{address.lstrip(':')}"
                self.lost.append("listen: it is for this machine only; for others, use 0.0.0.0")
            parse_address(address)
            self.top["listen"] = address

    def _groups(self) -> None:
        router = as_object(as_object(self._source.get("routing")).get("router"))
        settings = self._source | as_object(router.get("settings"))
        if (matrix := as_object(settings.get("matrix"))) and router.get("use") != "group":
            groups, lost = from_matrix(matrix, list(self.backends))
        else:
            groups, lost = from_groups(as_object(settings.get("groups")), list(self.backends))
        self.lost += lost
        for name in self.backends.keys() & groups.keys():
            self.backends[name]["group"] = groups[name]

    def _hooks(self) -> None:
        hooks = as_object(self._source.get("hooks"))
        self._lose(hooks, ["on_startup"], "hooks.")
        wanted = set(map(str, _listed(as_object(hooks.get("on_startup")).get("preload"))))
        for name, model in self.models.items():
            if wanted.intersection((name, *model.get("aliases", ()))):
                (entry,) = model["backends"]
                self.backends[as_object(entry).get("backend", entry)]["preload"] = True

    def _peer(self, name: str, peer: Json) -> None:
        self._lose(peer, ("proxy", "models", "apiKey", "filters"), place := f"peers.{name}.")
        prefix = name
        peer = expanded(peer, self._macros)
        name = f"peer-{name}" if name in self.backends else name
        self._add_backend(name, {"url": peer.get("proxy"), "api_key": peer.get("apiKey")})
        for model in map(str, _listed(peer.get("models"))):
            is_taken = any(model in (n, *m.get("aliases", ())) for n, m in self.models.items())
            peers = map(as_object, as_object(self._source.get("peers")).values())
            is_ambiguous = sum(model in map(str, _listed(p.get("models"))) for p in peers) > 1
            aliases = [] if is_taken or is_ambiguous else [model]
            entry = {"backend": name, "model": model}
            filters = as_object(peer.get("filters"))
            self._add_names(f"{prefix}/{model}", entry, aliases, filters, place)


def _nested(path: str, value: Any) -> Any:
    return reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


def _start_timeout(seconds: Any) -> Json | None:
    return {"start": f"{max(parse_duration(seconds), 15):g}s"} if seconds else None


def _parameters(section: object, mark: str = "") -> Json:
    """llama-swap reads a dot in a name as a step inward, and a `?` at its end as a default."""
    wanted = ((k, v) for k, v in as_object(section).items() if k.endswith("?") == bool(mark))
    return reduce(merged, (_nested(key.removesuffix("?"), value) for key, value in wanted), Json())


def _with_defaults_for_the_stripped(overrides: Json, defaults: Json) -> tuple[Json, Json]:
    """A parameter that is stripped is never there, so its default always applies."""
    stripped = {name for name, value in overrides.items() if value is None} & defaults.keys()
    rest = {name: value for name, value in defaults.items() if name not in stripped}
    return overrides | {name: defaults[name] for name in stripped}, rest
