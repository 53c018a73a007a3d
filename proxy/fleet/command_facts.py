"""What a backend's command, and the files that it names, tell before its server has run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.config.capabilities import Capabilities
from proxy.config.flags import FlagLimits, LlamaFlags, llama_flags, vllm_flag_limits
from proxy.config.schema import BackendSettings
from proxy.modelfiles.capabilities import expected_capabilities
from proxy.modelfiles.headers import Header, Unusable
from proxy.modelfiles.memory import VramEstimator

_HeadersByPath = Mapping[str, Header | Unusable]


@dataclass(frozen=True)
class CommandFacts:
    flags: LlamaFlags | None = None
    estimator: VramEstimator | None = None
    limits: FlagLimits = field(default_factory=FlagLimits)
    capabilities: Capabilities = field(default_factory=dict)
    source: object = None

    def updated(self, settings: BackendSettings, headers: _HeadersByPath) -> "CommandFacts":
        """Unless something has changed it is the same object, to which a correction is tied."""
        if self.source == _source(settings, self.flags, headers):
            return self
        flags = llama_flags(settings)
        source = _source(settings, flags, headers)
        if flags is None:
            return CommandFacts(limits=vllm_flag_limits(settings), source=source)
        estimator = VramEstimator.of(flags, headers, on_cards=bool(settings.cards))
        trained = estimator.model.trained_window if estimator else None
        limits = FlagLimits(flags.window(trained) if flags.context else None, flags.slots)
        return CommandFacts(
            flags, estimator, limits, expected_capabilities(flags, estimator), source
        )


def _source(settings: BackendSettings, flags: LlamaFlags | None, headers: _HeadersByPath) -> object:
    return settings, [headers.get(path) for path in flags.files] if flags else []
