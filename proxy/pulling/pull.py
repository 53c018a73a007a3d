"""One pull, from a name to its files. As a program, it takes its job and reports in JSON."""

import sys
import time

from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
from pydantic import TypeAdapter

from proxy.config.values import format_size
from proxy.modelfiles.headers import Unusable, parts_of
from proxy.pulling import quantisations
from proxy.pulling.download import Download, check_the_disk, note_the_revision
from proxy.pulling.hub import Repository, explained
from proxy.pulling.job import Progress, PullError, PullJob, Report
from proxy.pulling.quantisations import Quantisation

_SECONDS_BETWEEN_REPORTS = 0.2


def pull(job: PullJob, report: Report) -> str:
    """Returns the model's file. It blocks, and raises PullError."""
    disable_progress_bars()
    with explained(job.name.repository):
        repository = Repository(job.name.repository)
        chosen = _choose(job, repository, report)
        downloads = [Download(repository, repository.file(p), job.folder) for p in chosen.files]
        check_the_disk(downloads, job.folder)
        paths = {each.file.path: each.run(_now_and_then(report)) for each in downloads}
        if not job.folder:
            note_the_revision(repository)
    return str(paths[chosen.path])


def _choose(job: PullJob, repository: Repository, report: Report) -> Quantisation:
    offered = quantisations.named_by(job.name, repository.sizes)
    chosen, why = offered[0], "it was asked for."
    if not job.name.tag:
        header = repository.header_of(chosen.path)
        if isinstance(header, Unusable):
            labels = ", ".join(each.label for each in offered)
            raise PullError(
                f"{chosen.path} cannot be sized, since {header.why}. Put a quantisation after a "
                f"colon: {labels}"
            )
        chosen, why = quantisations.best_of(offered, header, job.room, repository.name)
    parts = len(parts_of(chosen.path))
    size = format_size(chosen.size + chosen.projector_size)
    size += f" in {parts} parts" * (parts > 1) + ", with its projector" * bool(chosen.projector)
    report(Progress(f"Taking {chosen.label} ({size}): {why}"))
    return chosen


def _now_and_then(report: Report) -> Report:
    due = 0.0
    told = 0

    def sometimes(progress: Progress) -> None:
        nonlocal due, told
        percent = 100 * (progress.completed or 0) // (progress.total or 1)
        if percent != told or not progress.total or time.monotonic() >= due:
            told = percent
            due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            report(progress)

    return sometimes


def main() -> None:
    adapter = TypeAdapter(Progress)

    def report(progress: Progress) -> None:
        sys.stdout.buffer.write(adapter.dump_json(progress) + b"\n")
        sys.stdout.buffer.flush()

    try:
        path = pull(TypeAdapter(PullJob).validate_json(sys.argv[1]), report)
    except PullError as error:
        report(Progress("", error=str(error)))
    else:
        report(Progress("Downloaded.", path=path))


if __name__ == "__main__":
    main()
