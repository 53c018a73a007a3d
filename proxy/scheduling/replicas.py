"""What the scheduler needs to know of other replicas of Turnout."""

from typing import NamedTuple

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.scheduling.claim import Claim, Lease


class LastTurn(NamedTuple):
    """Another replica sent a conversation's last prompt, which had these hashes, to this target."""

    target: Target
    hashes: tuple[int, ...]


class ReplicaSlots:
    """This base class is a Turnout that runs alone. `cluster/slots.py` overrides each method."""

    async def last_turn_of(self, claim: Claim) -> LastTurn | None:
        return None

    async def confirm(self, claim: Claim, lease: Lease) -> bool:
        """False if another replica took the slot first. The lease must be released either way."""
        return True

    def released(self, lease: Lease) -> None:
        return

    def note_waiting(self) -> None:
        return

    def running_elsewhere(self, backend: Backend) -> int:
        return 0
