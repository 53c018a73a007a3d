"""An operator's hand on the servers that Turnout starts: loading, unloading and their logs."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass

from proxy.admin import machines
from proxy.config.schema import ClientSettings
from proxy.config.values import did_you_mean
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.fleet.lifecycle import ARRIVING, Phase
from proxy.hosting.explicit_load import ModelLoader
from proxy.hosting.supervisor import Supervisor
from proxy.web.models import find_model

_OPERATOR = "admin"


@dataclass(frozen=True)
class ModelControls:
    fleet: Fleet
    loader: ModelLoader
    supervisor: Supervisor

    def _meant_by(self, name: str, *, is_a_backend: bool = False) -> tuple[Model, Backend | None]:
        """The name may be a model's, or else a backend's, such as one launch mode of a model."""
        catalog = self.fleet.catalog
        backend = self.fleet.backends.get(name)
        if backend and (is_a_backend or name not in catalog.names):
            for model in catalog.models.values():
                if backend in model.positions:
                    return model, backend
        if name not in catalog.names and (target := self._named_with_its_machine(name)):
            return catalog.models[target.key[0]], target.backend
        return find_model(self.fleet, name, ClientSettings()), None

    def _named_with_its_machine(self, name: str) -> Target | None:
        """In `pc/qwen`, the model may have its name here or its name there."""
        machine, _, rest = name.partition("/")
        for model in self.fleet.catalog.models.values():
            for target in model.targets:
                is_there = target.backend.name == machine and target.engine.is_turnout
                if is_there and rest in (model.name, target.upstream_name):
                    return target
        return None

    async def _wake(self, machine: Backend) -> Json:
        began = time.monotonic()
        await self.supervisor.wake(machine)
        if not machine.health.is_up:
            why = machine.lifecycle.start_failure or machine.state_reason
            raise ApiError(503, "no_backend", f"backend {machine.name}: {why}")
        seconds = round(time.monotonic() - began, 2)
        return {"model": None, "backend": machine.name, "gpus": [], "seconds": seconds}

    async def load(self, name: str, on_backend: str | None) -> Json:
        machine = self.fleet.backends.get(name)
        if machine and machine.settings.wake and name not in self.fleet.catalog.names:
            woken = await self._wake(machine)
            if not machine.settings.sleep:  # Otherwise its server may be asleep as well.
                return woken
        model, only = self._meant_by(name, is_a_backend=name == on_backend)
        wanted = on_backend or (only and only.name)
        began = time.monotonic()
        on = [each for each in model.positions if each.name == wanted] if wanted else None
        backend = (await self.loader.load(_OPERATOR, model, on)).backend
        cards = backend.card_names
        seconds = time.monotonic() - began
        answer = {"model": model.name, "backend": backend.name, "gpus": cards}
        machine_name = {"machine": backend.name} if backend.engine.is_turnout else {}
        return answer | {"seconds": round(seconds, 2)} | machine_name

    def _on_a_machine(self, name: str, front: Collection[str]) -> tuple[Backend, str] | None:
        """Returns the machine whose log is meant, and what the server is called there."""
        backends = self.fleet.backends
        if name in backends:
            if not (report := backends[name].facts.machine):
                return None
            offers = report.own_models
            meant = [each for each in offers if each.is_loaded] or offers
            if len(meant) != 1:
                names = ", ".join(f"{name}/{each.name}" for each in offers) or "it has none"
                raise bad_request(f"{name} is another Turnout; name one of its models ({names})")
            return backends[name], meant[0].name
        if model := self.fleet.catalog.names.get(name):
            onward = [each for each in model.targets if not each.leads_to(front)]
            logged = [t for t in onward if t.engine.is_turnout or t.backend.settings.command]
            best = max(logged, key=lambda t: (t.is_loaded, not t.engine.is_turnout), default=None)
            return (best.backend, best.upstream_name) if best and best.engine.is_turnout else None
        if target := self._named_with_its_machine(name):
            return target.backend, target.upstream_name
        first, _, rest = name.partition("/")
        is_named = rest and first in backends and backends[first].engine.is_turnout
        return (backends[first], rest) if is_named else None

    async def log(self, name: str, after: int, front: Collection[str]) -> Json:
        if remote := self._on_a_machine(name, front):
            return await machines.log_on(*remote, after)
        backends = self.fleet.backends
        model = self.fleet.catalog.names.get(name)
        meant = [backends[name]] if name in backends else list(model.positions) if model else []
        if not meant:
            message = f"no backend is named `{name}`; {did_you_mean(name, backends)}"
            raise ApiError(404, "backend_not_found", message)
        backend = max(
            meant, key=lambda each: (each.phase is not Phase.STOPPED, each.lifecycle.phase_began)
        )
        if (output := self.supervisor.log_of(backend)) is None:
            message = f"Turnout does not start backend {backend.name}, so it has no log of it"
            raise ApiError(409, "not_hosted", message)
        # A count from before a restart may be ahead of this one.
        count = output.count
        lines = output.after(after if after <= output.count else 0)
        hidden = await asyncio.to_thread(list, map(self.fleet.secrets.hide, lines))
        return {"backend": backend.name, "lines": hidden, "next": count}

    async def unload(
        self, name: str | None, on_backend: str | None, front: Collection[str]
    ) -> Json:
        """With no name, it unloads everything that Turnout can stop or put to sleep."""
        backends = list(self.fleet.backends.values())
        models = list(self.fleet.catalog.models.values())
        if name is not None:
            model, only = self._meant_by(name, is_a_backend=name == on_backend)
            backends = (
                [only] if only else [b for b in model.positions if on_backend in (None, b.name)]
            )
            models = models if only and only.name == name else [model]
        ours = list(filter(self.supervisor.can_unload, backends))
        remote = [
            target
            for model in models
            for target in model.targets
            if target.engine.is_turnout and target.backend in backends
            if not target.leads_to(front)
        ]
        if name is not None and not ours and not remote:
            message = f"Turnout does not start the servers of {name}, so it cannot unload them"
            raise ApiError(409, "not_hosted", f"{message}. Give the backend a `command` or `sleep`")
        present = [b.name for b in ours if b.phase in (*ARRIVING, Phase.RUNNING)]
        self.supervisor.unload(ours, by_name=name is not None)
        await asyncio.gather(*map(self.supervisor.until_gone, ours))
        if staying := [b.name for b in ours if b.state is State.UP and not b.settings.command]:
            raise ApiError(409, "not_unloaded", f"{', '.join(staying)} could not be put to sleep")
        elsewhere, warnings = await self._unload_elsewhere(remote)
        if warnings and name is not None and not (ours or elsewhere):
            raise ApiError(409, "not_hosted", warnings[0])
        return {"unloaded": present + elsewhere} | ({"warnings": warnings} if warnings else {})

    async def _unload_elsewhere(self, targets: list[Target]) -> tuple[list[str], list[str]]:
        """Returns what was unloaded, and why any model that is loaded there was not."""
        unloaded: list[str] = []
        warnings: list[str] = []

        async def unload(target: Target) -> None:
            try:
                unloaded.extend(
                    await machines.unload_on(target.backend, target.served_name, self.fleet)
                )
            except ApiError as error:
                if target.is_loaded or error.code != "not_hosted":
                    warnings.append(error.message)

        awake = {(t.backend, t.served_name): t for t in targets if t.backend.health.is_up}
        await asyncio.gather(*map(unload, awake.values()))
        return sorted(set(unloaded)), sorted(set(warnings))
