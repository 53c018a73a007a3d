"""The manual's pages of keys, commands and metrics, made from the code."""

from typing import get_args

import click

from proxy.cli import main
from proxy.config import values
from proxy.config.json_schema import descriptions_of
from proxy.config.marker_families import FAMILIES
from proxy.config.repair_names import DESCRIPTIONS
from proxy.config.schema import BackendTimeouts, Config
from proxy.config.section import is_section
from proxy.telemetry.metrics import ClusterStatus, Metrics

_MADE = "<!-- `make docs` writes this page from {}. -->"
# These are described under another heading.
_ELSEWHERE = ("model_defaults", "clients.NAME.reasoning")
_WORDS = {"markers": "auto", "repair": "true"}
_SHARED_OPTIONS = {"path": "[-c FILE]", "url": "[--url URL]", "as_json": "[--json]"}


def _table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def _page(title, source, *parts):
    return "\n\n".join((f"# {title}", _MADE.format(source), *parts)) + "\n"


def _in_units(value, units):
    size, name = next((size, name) for name, size in units.items() if value % size == 0)
    return f"{value // size:g}{name}"


def _default_of(key, field):
    def is_a(*kinds):
        return any(get_args(kind)[1] in field.metadata for kind in kinds)

    value = field.get_default(call_default_factory=True) if not field.is_required() else None
    if key in _WORDS:
        return _WORDS[key]
    if value in (None, (), {}, "") or is_section(type(value)):
        return ""
    if is_a(values.Duration, values.DurationOrOff):
        return _in_units(value, {"d": 86400, "h": 3600, "m": 60, "s": 1}) if value else "off"
    if is_a(values.Size) and value:
        return _in_units(value, {"GiB": 1 << 30, "MiB": 1 << 20})
    if isinstance(value, tuple):
        return (":" if isinstance(value, values.Address) else " ").join(map(str, value))
    return str(value).lower()


def _section_in(kind):
    """Gives the section that a key holds, and whether it maps names to those."""
    if is_section(kind):
        return kind, False
    inner = next(filter(None, (_section_in(each)[0] for each in get_args(kind))), None)
    return inner, get_args(kind)[:1] == (str,)


def _tables_of(path, section):
    rows, below = [], []
    for key, text in descriptions_of(section).items():
        field, name = section.model_fields[key], f"`{key}`"
        inner, is_named = _section_in(field.annotation)
        inner_path = f"{path}.{key}".lstrip(".") + ".NAME" * is_named
        if inner not in (None, BackendTimeouts) and inner_path not in _ELSEWHERE:
            below += _tables_of(inner_path, inner)
            name = f"[{name}](#{inner_path.replace('.', '').lower()})"
        default = _default_of(key, field)
        rows.append((name, default and f"`{default}`", text))
    assert len(rows) == len(section.model_fields), f"a key of {path} has no docstring"
    short = [f"`X` is short for `{{{section.short_key}: X}}`."] if section.short_key else []
    return [
        f"## {path or 'Top level'}",
        *short,
        _table(("Key", "Default", "Meaning"), rows),
        *below,
    ]


def _markers():
    found = {markers.opens[0] for markers in FAMILIES["auto"]}
    names = {}
    for name, family in FAMILIES.items():
        if name not in ("auto", "none"):
            names.setdefault(family[0].opens[0], []).append(f"`{name}`")
    rows = [(", ".join(v), f"`{k}`", "Yes" if k in found else "No") for k, v in names.items()]
    return _table(("Family", "Opens with", "Found with `auto`"), rows)


def keys():
    return _page(
        "Keys of routes.yaml",
        "proxy/config/",
        "[Configuration](configuration.md) says how values are written, and when they apply.",
        *_tables_of("", Config),
        "## Markers",
        _markers(),
        "## Repairs",
        _table(
            ("Repair", "What it does"), [(f"`{k}`", v) for k, v in sorted(DESCRIPTIONS.items())]
        ),
    )


def _described(command, context):
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            inner = command.get_command(context, name)
            yield from _described(inner, click.Context(inner, context, name))
        return
    options = [
        each for each in command.params if isinstance(each, click.Option) and not each.hidden
    ]
    shared = [_SHARED_OPTIONS[each.name] for each in options if each.name in _SHARED_OPTIONS]
    arguments = command.collect_usage_pieces(context)[1:]
    yield f"## {context.command_path}"
    yield f"`{' '.join((context.command_path, *shared, *arguments))}`"
    yield " ".join(command.help.split())
    records = (e.get_help_record(context) for e in options if e.name not in _SHARED_OPTIONS)
    if lines := [f"- `{flag}`: {' '.join(text.split())}" for flag, text in records]:
        yield "\n".join(lines)


def commands():
    return _page(
        "Commands",
        "proxy/cli/",
        "Commands read `routes.yaml` in the current folder, or the file that `-c FILE` names. They "
        "find a running Turnout at its `listen`, or at `--url URL`. The admin key comes from "
        "`TURNOUT_ADMIN_KEY`, from that file, or from where Turnout keeps its own. `--json` prints "
        "the answer as JSON. A command that refuses says why, and exits with status 1.",
        *_described(main, click.Context(main, info_name="turnout")),
    )


async def metrics(lab):
    """The metrics of a cluster are asked for too, without one."""
    _, proxy = await lab.pair()
    turnout = proxy.turnout
    parts = (turnout.fleet, turnout.scheduler, turnout._recorder._quotas, turnout._recorder)
    made = Metrics(*parts, lambda: ClusterStatus(True, 1, ""))
    await made.render()
    declared = [*(family._metric for family in made._families), made.config_valid]
    found = [(e._name, e._type, e._labelnames, e._documentation) for e in declared]
    found += [(e.name, e.type, e._labelnames, e.documentation) for e in made.collect()]
    rows = [
        (f"`{name}{'_total' * (kind == 'counter')}`", kind, ", ".join(labels), text)
        for name, kind, labels, text in sorted(found)
    ]
    return _page(
        "Metrics",
        "proxy/telemetry/metrics.py",
        "`GET /metrics` serves these, and the usual `turnout_process_*`. A request for an unknown "
        'model has `model="unknown"`, and one that reached no backend has `backend="none"`. '
        "[Monitoring](monitoring.md) says how to scrape them.",
        _table(("Name", "Type", "Labels", "Meaning"), rows),
    )
