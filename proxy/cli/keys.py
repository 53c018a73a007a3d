"""turnout key add and revoke"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import click

from proxy.cli.common import DEFAULT_CONFIG, CommandError, counted, json_option, print_json
from proxy.cli.remote import NoAnswer, NotAdmitted, RunningProxy, proxy_options
from proxy.config import keys
from proxy.config.atomic_save import change_file
from proxy.config.document import plain_data
from proxy.config.key_edits import clients_in, lets_anyone_in, with_key_added, with_keys_revoked
from proxy.config.problems import ConfigError
from proxy.config.schema import ANONYMOUS
from proxy.config.text_edits import NotEditable
from proxy.config.values import did_you_mean
from proxy.core.jsonio import as_object
from proxy.core.log import printable

_UNTIL_IT_NOTICES = 1.5
_Clients = dict[str, list[str]]


def _change(path: Path, change: Callable[[bytes, _Clients], bytes], by_hand: str) -> _Clients:
    """Returns the clients as they were."""
    clients: _Clients = {}

    def edit(content: bytes) -> bytes:
        clients.update(clients_in(content, str(path)))
        return change(content, clients)

    if path == DEFAULT_CONFIG and not path.exists():
        raise CommandError(
            "there is no routes.yaml here. Write one with `turnout init`, or use -c FILE"
        )
    try:
        change_file(path, edit)
    except ConfigError as error:
        raise CommandError(f"{error}\nNo key was changed.") from None
    except (NotEditable, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CommandError(printable(f"{path} was not changed: {reason}. {by_hand}")) from None
    return clients


def _note(line: str) -> None:
    click.echo(printable(line), err=True)


def _put_in_force(url: str | None, path: Path) -> None:
    """Has the proxy reload now, so that the change is in force when the command returns."""
    with contextlib.suppress(OSError, ConfigError):
        if as_object(plain_data(path.read_bytes(), "")).get("cluster"):
            _note("Each replica goes by its own file, so make this change in any other copy too.")
    with contextlib.suppress(CommandError):
        proxy = RunningProxy(url, path)
        try:
            if url or proxy.serves(path):
                proxy.call("POST", "/admin/reload")
        except NotAdmitted:
            time.sleep(_UNTIL_IT_NOTICES)
            if proxy.has_rejected_its_file():
                _note(f"warning: Turnout at {proxy.url} has rejected its file; its log says why")
        except NoAnswer as silence:
            if url:
                _note(f"warning: {silence.message}")
        except CommandError as refusal:
            click.echo(f"warning: {refusal.message}", err=True)


@click.group()
def key() -> None:
    """Add and revoke clients' keys, by editing the config file."""


@key.command()
@click.argument("name")
@proxy_options
@json_option
def add(name: str, url: str | None, path: Path | None, as_json: bool) -> None:
    """Make a key for a client, print it once, and put its hash in the file."""
    if not name or name != name.strip() or not name.isprintable() or "${" in name:
        raise CommandError("a client's name must be printable text, with no space at either end")
    path = path or DEFAULT_CONFIG
    secret = keys.new_key()
    hashed = keys.digest(secret)
    before = _change(
        path,
        lambda content, _: with_key_added(content, name, hashed),
        f"Add a key under `clients.{name}.api_key` yourself",
    )
    if as_json:
        print_json({"client": name, "key": secret, "hash": hashed})
    else:
        click.echo(secret)
    _note(f"This key of {name} is shown only now; {path} holds its hash.")
    if older := len(before.get(name, ())):
        fix = f"`turnout key revoke {name} --keep-newest` ends that"
        _note(f"Its {counted(older, 'older key')} will go on working; {fix}.")
    if twin := next((n for n in before if n != name and n.casefold() == name.casefold()), None):
        _note(f"warning: {name} is a new client, and shares no limits with {twin}")
    if not before or (name == ANONYMOUS and before.get(name) == []):
        _note("From now on, a request with no key is refused.")
        _note("The page needs the admin key too; `turnout status` gives the link to it.")
    _put_in_force(url, path)


@key.command()
@click.argument("name")
@click.option("--keep-newest", is_flag=True, help="Keep the key that was added last.")
@proxy_options
@json_option
def revoke(name: str, keep_newest: bool, url: str | None, path: Path | None, as_json: bool) -> None:
    """Take a client's keys away. Its other settings stay."""

    def change(content: bytes, clients: _Clients) -> bytes:
        if name not in clients:
            raise CommandError(
                printable(f"no client is named `{name}`; {did_you_mean(name, clients)}")
            )
        if keep_newest and "${file:" in (newest := "".join(map(str, clients[name][-1:]))):
            raise CommandError(
                printable(f"its newest key comes from {newest}; delete older ones there")
            )
        return with_keys_revoked(content, name, keep_newest=keep_newest)

    path = path or DEFAULT_CONFIG
    before = _change(path, change, f"Set `api_key: []` on the client {name} yourself")
    had = len(before[name])
    kept = min(had, keep_newest)
    _put_in_force(url, path)
    if as_json:
        print_json({"client": name, "revoked": had - kept, "kept": int(kept)})
    else:
        left = "keeps its newest" if kept else "has none left"
        click.echo(printable(f"Revoked {counted(had - kept, 'key')}; {name} {left}."))
    if lets_anyone_in(path.read_bytes()):
        _note(f"warning: while `{ANONYMOUS}` needs no key, a revoked key gets in as that client")
