"""Keeps what was learned in the state folder, so that a restart does not begin from nothing."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from proxy.chat.repairs.table import Quirk
from proxy.config.capabilities import Capability
from proxy.config.repair_names import ALL_REPAIRS, Repair
from proxy.config.schema import Config
from proxy.config.values import DAY
from proxy.core.clock import Clock
from proxy.core.jsonio import well_formed
from proxy.core.tasks import supervise, wait_at_most
from proxy.core.threads import on_own_thread
from proxy.engines.base import ModelFacts, ServerFacts
from proxy.engines.detection import ENGINES
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.fleet.lifecycle import Measurements, Phase
from proxy.modelfiles.names import Named
from proxy.prediction.forecaster import Forecaster
from proxy.state import learned_format
from proxy.state.folder import DISK_TIMEOUT, FromALaterRelease, StateFolder
from proxy.state.folder_lookup import note_setup
from proxy.state.learned_format import (
    FILE,
    LearnedFile,
    SavedBackend,
    SavedModel,
    SavedQuirks,
    SavedRun,
)
from proxy.state.learned_predictions import (
    recall_model_stats,
    recall_target_stats,
    saved_model_stats,
    saved_target_stats,
)
from proxy.state.stamps import stamp_of

_LOOK_SECONDS = 0.5
_SAVE_SECONDS = 30.0
_MOST_ABSENT = 200  # So many names are kept that the config no longer has, and may have again.
T = TypeVar("T")


class LearnedState:
    """Owns `learned.json`. It hands what the file holds to each owner, and saves their figures."""

    def __init__(
        self,
        state: StateFolder,
        fleet: Fleet,
        forecaster: Forecaster,
        config_path: Path | None,
        file: Callable[[], Config],
        model_names: Callable[[], Mapping[str, Named]],
        clock: Clock,
    ) -> None:
        self._file = file
        self._model_names = model_names
        self._now = clock
        self._config_path = config_path
        self._state = state
        self._fleet = fleet
        self._forecaster = forecaster
        self._learned = LearnedFile()
        self._may_write = True
        self._config: Config | None = None  # The backends of this config have been recalled.
        self._recalled: dict[Backend, str] = {}  # It has each one's `server_digest` at that time.
        self._writing: asyncio.Future[None] | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await wait_at_most(DISK_TIMEOUT, self._recall_backends())
        keeping = supervise("saving what was learned", self._keep_up)
        try:
            yield
        finally:
            keeping.cancel()
            await wait_at_most(DISK_TIMEOUT, self._save())

    async def open(self) -> dict[str, Named]:
        """Returns the names that the folders' models had, by path."""
        path = self._state.path / FILE
        try:
            if content := await on_own_thread(self._state.read, FILE):
                self._learned = await on_own_thread(learned_format.parse, content)
        except OSError as error:
            self._warn(error)
        except ValueError:
            self._fleet.hints.give(f"{path} is damaged, so Turnout learns afresh and replaces it")
        except FromALaterRelease:
            self._may_write = False
            self._fleet.hints.give(
                f"{path} is from a later release, so it is neither used nor changed. "
                "Delete it, or set `state` to another folder"
            )
        for name, stats in self._learned.models.items():
            recall_model_stats(self._forecaster.model_stats[name], stats)
        unknown = (0, int(time.time()) // DAY)
        return {
            path: Named(name, *self._learned.files_seen.get(path, unknown))
            for path, name in self._learned.file_names.items()
        }

    async def _keep_up(self) -> None:
        """A start or a sleep is saved at once; speeds can wait."""
        phases = dict[Backend, object]()
        due = self._now() + _SAVE_SECONDS
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self._fleet.config is not self._config:
                await self._recall_backends()
            latest: dict[Backend, object] = {
                backend: (backend.phase, backend.lifecycle.measurements, _kept_listing(backend))
                for backend in self._recalled
            }
            if latest != phases or self._now() >= due:
                phases = latest
                due = self._now() + _SAVE_SECONDS
                await self._save()

    async def _recall_backends(self) -> None:
        config = self._fleet.config
        known = self._recalled
        if config.state == "auto":
            with contextlib.suppress(OSError):  # Saving what was learned warns of that.
                await on_own_thread(note_setup, self._state, self._file(), self._config_path)
        sections = {backend: backend.settings for backend in self._fleet.backends.values()}
        new = {b: each for b, each in sections.items() if known.get(b) != each.server_digest}
        stamps = await on_own_thread(list[str], map(stamp_of, new.values()))
        self._config = config
        self._recalled = {backend: each.server_digest for backend, each in sections.items()}
        by_stamp = {each.stamp: each for each in self._learned.backends.values()}
        for (backend, settings), stamp in zip(new.items(), stamps, strict=True):
            saved = self._learned.backends.get(backend.name)
            if (
                not backend.lifecycle.measurements.stamp
                and backend.settings.server == settings.server
            ):
                # It may have been renamed.
                if saved := saved if saved and saved.stamp == stamp else by_stamp.get(stamp):
                    self._recall(backend, saved)
                else:
                    backend.lifecycle.recall(Measurements(stamp))

    def _recall(self, backend: Backend, saved: SavedBackend) -> None:
        for name, each in saved.profiles.items():
            stats = self._forecaster.stats(backend, name)
            if not stats.speeds.is_measured:
                recall_target_stats(stats, each, self._forecaster.index, self._now())
        for quirks in saved.quirks:
            known = (Quirk(Repair(n), d) for n, d in quirks.repairs.items() if n in ALL_REPAIRS)
            backend.learn_quirks((quirks.model, quirks.fingerprint), tuple(known))
        measured = Measurements(
            saved.stamp,
            wake_seconds=saved.wake_seconds,
            sleep_mark=saved.sleep_mark,
            vram_to_wake=saved.vram_to_wake,
        )
        if (run := saved.run) and backend.settings.wake and not backend.facts.models:
            _recall_run(backend, run)
        elif run and backend.phase is Phase.STOPPED:
            _recall_run(backend, run)
            vram = run.measured_vram if run.configured_vram == backend.settings.vram else 0
            measured = measured._replace(
                load_seconds=run.load_seconds, vram=vram, context=run.given_context
            )
        backend.lifecycle.recall(measured)
        self._fleet.health_changed(backend)

    async def _save(self) -> None:
        # The last write's caller was cancelled, and that write must not land after this one.
        if self._writing:
            await asyncio.wait([self._writing])
        before = self._learned
        model_stats = self._forecaster.model_stats
        models = {
            n: saved_model_stats(model_stats[n])
            for n in self._fleet.catalog.models
            if n in model_stats
        }
        backends = {b.name: self._saved(b) for b in self._recalled if _is_worth_saving(b)}
        stamps = {each.stamp for each in backends.values()}
        others = {name: each for name, each in before.backends.items() if each.stamp not in stamps}
        now = LearnedFile(models=_over(models, before.models), backends=_over(backends, others))
        files = {p: each for p, each in self._model_names().items() if p == well_formed(p)}
        now.file_names = {path: each.name for path, each in files.items()}
        now.files_seen = {path: (each.fingerprint, each.last_seen) for path, each in files.items()}
        if now == before or not self._may_write:
            return
        self._writing = on_own_thread(self._write, now)
        try:
            await asyncio.shield(self._writing)
            self._learned = now
        except OSError as error:
            self._warn(error)

    def _write(self, content: LearnedFile) -> None:
        self._state.write(FILE, learned_format.written(content))

    def _saved(self, backend: Backend) -> SavedBackend:
        profiles = self._forecaster.stats_on(backend)
        is_started = backend.settings.command is not None
        is_kept = is_started or backend.settings.wake is not None
        measured = backend.lifecycle.measurements
        return SavedBackend(
            stamp=measured.stamp,
            profiles={name: saved_target_stats(stats) for name, stats in profiles.items()},
            run=_saved_run(backend) if is_kept and backend.facts.models else None,
            wake_seconds=measured.wake_seconds,
            sleep_mark=None if is_started else measured.sleep_mark,
            vram_to_wake=measured.vram_to_wake,
            quirks=[
                SavedQuirks(*model, {quirk.repair: quirk.details for quirk in each})
                for model, each in backend.quirks.items()
            ],
        )

    def _warn(self, error: OSError) -> None:
        self._fleet.hints.give(
            f"the state folder {self._state.path} cannot be used ({error.strerror}), so what "
            "Turnout learns and counts is lost at a restart. Set `state` to another folder, "
            "or to `off`"
        )


def _kept_listing(backend: Backend) -> list[str]:
    """A machine's models must stay listed while it sleeps."""
    return list(backend.facts.models) if backend.settings.wake else []


def _is_worth_saving(backend: Backend) -> bool:
    return bool(backend.lifecycle.measurements.stamp) and not backend.removed


def _over(present: dict[str, T], earlier: dict[str, T]) -> dict[str, T]:
    absent = [(name, value) for name, value in earlier.items() if name not in present]
    return present | dict(absent[:_MOST_ABSENT])


def _saved_run(backend: Backend) -> SavedRun:
    measured = backend.lifecycle.measurements
    models = backend.facts.models.items()
    return SavedRun(
        engine=backend.engine.name,
        models={name: _saved_model(facts) for name, facts in models if not facts.comes_back},
        slots=backend.facts.slots,
        shares_context=backend.has_run_out_of_shared_context,
        load_seconds=measured.load_seconds,
        configured_vram=backend.settings.vram,
        measured_vram=measured.vram,
        given_context=measured.context,
    )


def _saved_model(facts: ModelFacts) -> SavedModel:
    capabilities = {each.value: has for each, has in facts.capabilities.items()}
    thinking = (facts.can_think, facts.template_reads_effort)
    return SavedModel(facts.window, facts.fingerprint, *thinking, capabilities, facts.size)


def _recalled_model(saved: SavedModel) -> ModelFacts:
    told = {each: saved.capabilities[each] for each in Capability if each in saved.capabilities}
    return replace(ModelFacts(**asdict(saved)), capabilities=told)


def _recall_run(backend: Backend, run: SavedRun) -> None:
    models = {name: _recalled_model(model) for name, model in run.models.items()}
    engine = ENGINES.get(run.engine) if backend.settings.engine == "auto" else None
    backend.learn(ServerFacts(models, run.slots), engine)
    if run.shares_context:
        backend.ran_out_of_shared_context()
