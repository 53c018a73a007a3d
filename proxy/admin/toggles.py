"""What an operator changes by having Turnout edit its own file: toggles and the profile."""

import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from proxy.config import card_ids
from proxy.config.profiles import NO_PROFILE
from proxy.config.schema import Config, GpuSettings, Switchable
from proxy.config.switch_edits import with_profile, with_switch
from proxy.config.values import did_you_mean, format_moment, parse_duration
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object
from proxy.fleet.backend import Backend
from proxy.fleet.dns_backends import AddressBackend
from proxy.fleet.fleet import Fleet
from proxy.fleet.folder_backends import FolderBackend
from proxy.fleet.machine_cards import cards_of_machines
from proxy.reload.effective_config import EffectiveConfig
from proxy.reload.reloader import Change, Reloader

_LONGEST_BREAK = 3650 * 86400


def switch_for(enabled: bool, duration: str | None) -> Switchable:
    """Raises ValueError."""
    if duration is None:
        return Switchable(enabled=enabled)
    if not 0 < (seconds := parse_duration(duration)) <= _LONGEST_BREAK:
        raise ValueError("the duration must be longer than 0s, and at most ten years")
    return Switchable(disabled_until=datetime.fromtimestamp(math.ceil(time.time() + seconds), UTC))


def switch_as_json(entry: Switchable) -> Json:
    until = entry.disabled_until and format_moment(entry.disabled_until)
    return {"enabled": entry.enabled, "disabled_until": until}


def entry_of(backend: Backend) -> str:
    """Returns the name under which the config switches this backend."""
    return backend.settings.of if isinstance(backend.settings, AddressBackend) else backend.name


def _setting(switch: Switchable) -> str:
    if switch.disabled_until:
        return f"`disabled_until: {format_moment(switch.disabled_until)}`"
    return f"`enabled: {str(switch.enabled).lower()}`"


def _in_profile(config: Config, section: str, name: str) -> Json:
    overlay = as_object(as_object(config.profiles.get(config.profile or "")).get(section))
    return as_object(overlay.get(name))


def is_set_by_profile(config: Config, section: str, name: str) -> bool:
    """Whether a toggle would rewrite the profile that is in force."""
    return not _in_profile(config, section, name).keys().isdisjoint(Switchable.model_fields)


def _switched(
    content: bytes, file: Config, section: str, name: str, switch: Switchable
) -> tuple[bytes, Config]:
    is_off_by_the_profile = (
        "enabled" in _in_profile(file, section, name) and not getattr(file, section)[name].enabled
    )
    if switch.disabled_until and is_off_by_the_profile:  # It would come back with the profile on.
        message = f"{name} is disabled already, for as long as the profile {file.profile} applies"
        raise ApiError(409, "config_read_only", f"{message}. `turnout profile none` ends that")
    return with_switch(content, file, section, name, switch)


@dataclass(frozen=True)
class Toggles:
    """Switches backends, cards and profiles by editing routes.yaml.

    It keeps no switch of its own, so the file stays the only configuration.
    """

    fleet: Fleet
    effective: EffectiveConfig
    reloader: Reloader | None

    @property
    def _file(self) -> Reloader:
        if self.reloader is None:
            message = "Turnout was started with no config file. Write one with `turnout init`"
            fix = "and start Turnout again in that folder, without --folder or --backend"
            raise ApiError(409, "no_config_file", f"{message}, {fix}")
        return self.reloader

    async def reload(self) -> Json:
        changes = await self._file.reload()
        if problems := self._file.problems:
            lines = [*problems, "the file was not applied; the previous config keeps serving"]
            raise ApiError(409, "config_invalid", "\n".join(lines))
        return {"changes": changes, "warnings": self._file.warnings}

    async def toggle_backend(self, name: str, switch: Switchable) -> Json:
        served = self.fleet.backends.get(name)
        of_a_folder = served and isinstance(served.settings, FolderBackend) and served.settings
        if of_a_folder and not of_a_folder.folder_is_enabled and switch == Switchable():
            message = f"{name} is disabled with its whole folder"
            fix = "Change the folder's `enabled`, or leave the profile that sets it"
            raise ApiError(409, "config_read_only", f"{message}. {fix}")

        def change(content: bytes, file: Config) -> tuple[bytes, Config]:
            if name in file.own_backends or of_a_folder:
                return _switched(content, file, "backends", name, switch)
            if isinstance(replica := self.fleet.config.backends.get(name), AddressBackend):
                message = f"{name} is one address of the backend {replica.of}, so it has no entry"
                fix = f"Take it out of that name, or switch all of {replica.of}"
                raise ApiError(409, "config_read_only", f"{message}. {fix}")
            message = f"no backend is named `{name}`; {did_you_mean(name, self.fleet.backends)}"
            raise ApiError(404, "backend_not_found", message)

        outcome = await self._toggle(change, f"{_setting(switch)} on backend {name}")
        meant = [each for each in self.fleet.backends.values() if entry_of(each) == name]
        state = {**switch_as_json(meant[0].settings), "in_flight": sum(b.in_flight for b in meant)}
        return {"backend": name, **state, **outcome}

    async def _toggle(self, change: Change, what: str) -> Json:
        before = self.fleet.config.profiles
        changes = await self._file.edit(change, what)
        config = self.fleet.config
        warning = f"the profile {config.profile} sets this, so the change was made in that profile"
        if config.profiles == before:
            return {"changes": changes, "warnings": []}
        return {"changes": changes, "warnings": [warning], "edited_profile": config.profile}

    async def toggle_card(self, asked: str, switch: Switchable) -> Json:
        name = self._card_named(asked)
        for card in cards_of_machines(self.fleet.backends.values()):
            if card["name"] == name and name not in self.fleet.config.gpus:
                message = f"each machine owns its cards, so switch {name} on {card['machine']}"
                raise ApiError(409, "config_read_only", f"{message}, or switch all of that backend")

        def change(content: bytes, file: Config) -> tuple[bytes, Config]:
            if name not in file.gpus and not _is_an_address(name):
                raise _no_such_card(name, list(file.gpus))
            return _switched(content, file, "gpus", name, switch)

        outcome = await self._toggle(change, f"{_setting(switch)} on the card {name}")
        on_it = self.backends_on(name)
        state = {"in_flight": sum(b.in_flight for b in on_it), "backends": [b.name for b in on_it]}
        return {"gpu": name, **switch_as_json(self.fleet.config.card(name)), **state, **outcome}

    def _card_named(self, asked: str) -> str:
        """Returns the config's name for the card, or else the address by which it is known."""
        if asked in self.fleet.config.gpus or not _is_an_address(asked):
            return asked
        address = GpuSettings.model_validate(asked)
        cards = self.fleet.gpus.cards()
        for name, card in cards:
            if card.is_named_by(address):
                return name or card.pci or asked
        if name := next(
            (n for n, s in self.fleet.config.cards().items() if s.is_at(address)), None
        ):
            return name
        raise _no_such_card(asked, [name or card.pci or card.identity for name, card in cards])

    def backends_on(self, name: str) -> list[Backend]:
        """Returns the backends that have a request or one of Turnout's processes on that card."""
        config = self.fleet.config
        find = self.fleet.gpus.find
        settings = config.card(name)
        card = find(settings)

        def is_there(backend: Backend) -> bool:
            return bool(backend.has_process or backend.in_flight) and any(
                card.is_named_by(each)
                if card
                else (each.pci, each.uuid) == (settings.pci, settings.uuid)
                for each in self.fleet.cards_of(backend)
            )

        return list(filter(is_there, self.fleet.backends.values()))

    async def choose_profile(self, name: str) -> Json:
        def change(content: bytes, file: Config) -> tuple[bytes, Config]:
            if name not in (*file.profiles, NO_PROFILE):
                message = f"no profile is named `{name}`; {did_you_mean(name, file.profiles)}"
                raise ApiError(404, "profile_not_found", message)
            return with_profile(content, file, name)

        changes = await self._file.edit(change, f"`profile: {name}`")
        chosen = name if name in self.fleet.config.profiles else None
        return {"profile": chosen, "changes": changes, "warnings": self._file.warnings}


def _is_an_address(name: str) -> bool:
    return bool(card_ids.canonical_pci(name) or card_ids.canonical_uuid(name))


def _no_such_card(name: str, known: list[str]) -> ApiError:
    return ApiError(404, "gpu_not_found", f"no card is named `{name}`; {did_you_mean(name, known)}")
