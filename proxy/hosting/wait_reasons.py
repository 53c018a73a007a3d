"""The words for why a load waits, or why it cannot be done."""

from proxy.config.values import format_moment, format_size
from proxy.fleet.lifecycle import Phase
from proxy.gpus.listing import describe_holders
from proxy.hosting.load_job import LoadJob, LoadKind, Shortage
from proxy.hosting.snapshot import CardSnapshot, ServerSnapshot, Snapshot
from proxy.scheduling.wait import Obstacle

CALLED_OFF = Obstacle("it was unloaded while it was loading")


def why_not(job: LoadJob, shortage: Shortage, snapshot: Snapshot) -> Obstacle:
    if rival := shortage.rival:
        runs = f"{rival.occupant.name} runs{' and is pinned' * rival.is_pinned}"
        return Obstacle(f"only one of the group `{job.group}` runs at a time, and {runs}")
    count = job.card_count
    wanted = "a card" if count == 1 else f"{count} cards"
    if need := job.need.on_each:
        beside = f" and a margin of {format_size(shortage.margin)}" if shortage.margin else ""
        wanted = f"{format_size(need)}{beside} on {'each of ' * (count > 1)}{wanted}"
    states = (_state_of(name, snapshot.cards.get(name)) for name in job.cards)
    return Obstacle(f"it needs {wanted}, but {' and '.join(states)}")


def _state_of(name: str, card: CardSnapshot | None) -> str:
    if card is None:
        return f"{name} was not found"
    settings = card.settings
    if not settings.enabled:
        until = settings.disabled_until
        return f"{name} is disabled" + (f" until {format_moment(until)}" if until else "")
    if card.is_taken_by_comfyui():
        return f"ComfyUI is working on {name}, where it comes first"
    if card.reading.free is None:
        return f"{name} has no reading"
    notes = [f"{format_size(settings.reserve)} reserved"] if settings.reserve else []
    if holders := describe_holders(card.reading.holders):
        notes.append(f"held by {holders}")
    if card.comfyui and card.comfyui.held:
        activity = "working" if card.comfyui.is_working else "idle"
        notes.append(f"ComfyUI is {activity} with {format_size(card.comfyui.held)}")
    free = f"{name} has {format_size(card.reading.free)} free"
    return f"{free} [{', '.join(notes)}]" if notes else free


def why_not_yet(job: LoadJob, snapshot: Snapshot) -> Obstacle | None:
    """Returns None if nobody else is in the job's way."""
    if job.kind is LoadKind.RESTART:
        return None
    if awaited := _awaited(job, snapshot, with_activities=False):
        return Obstacle(f"it waits for {_awaited(job, snapshot, with_activities=True)}", awaited)
    return None


def _awaited(job: LoadJob, snapshot: Snapshot, *, with_activities: bool) -> str:
    def listed(servers: list[ServerSnapshot]) -> str:
        return ", ".join(
            _doing(each) if with_activities else each.occupant.name for each in servers
        )

    others = [s for s in snapshot.servers if s.id != job.server and s.phase is not Phase.ASLEEP]
    if rivals := [each for each in others if job.group and each.group == job.group]:
        return f"the group `{job.group}`, held by {listed(rivals)}"
    cards = []
    for card in snapshot.usable(job.cards):
        ours = listed([each for each in others if card.key in each.cards])
        if holders := ours or describe_holders(card.reading.holders):
            cards.append(f"the card {card.name}, held by {holders}")
    return ", or for ".join(cards)


def _doing(server: ServerSnapshot) -> str:
    if server.phase is not Phase.RUNNING:
        return f"{server.occupant.name} ({server.phase})"
    return f"{server.occupant.name} ({'replying' if server.occupant.is_replying else 'idle'})"
