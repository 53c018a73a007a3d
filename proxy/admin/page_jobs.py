"""Loading, unloading and pulling as jobs, each with the words that the page shows."""

from contextlib import aclosing

from proxy.admin.jobs import Job
from proxy.admin.model_controls import ModelControls
from proxy.core.errors import bad_request
from proxy.fleet.fleet import Fleet
from proxy.pulling.job import PullError, hub_name
from proxy.pulling.puller import pull_for


async def loading(controls: ModelControls, name: str, backend: str | None, job: Job) -> str:
    answer = await controls.load(name, backend)
    if answer["model"] is None:
        return f"{answer['backend']} is awake."
    where = f" on {answer['backend']}" * (answer["backend"] != answer["model"])
    return f"{answer['model']} is loaded{where}."


async def unloading(controls: ModelControls, name: str, backend: str | None, job: Job) -> str:
    answer = await controls.unload(name, backend, ())
    names = ", ".join(answer["unloaded"])
    outcome = f"Unloaded {names}." if names else f"{name} was not loaded."
    return "\n".join((outcome, *answer.get("warnings", ())))


async def pulling(fleet: Fleet, name: str, job: Job) -> str:
    choice = ""
    try:
        async with aclosing(pull_for(fleet, hub_name(fleet.secrets.hide(name)))) as steps:
            async for progress in steps:
                choice = choice or progress.status
                job.text = "\n".join(dict.fromkeys((choice, progress.status)))
                job.completed = progress.completed
                job.total = progress.total
    except PullError as error:
        raise bad_request(str(error)) from None
    return f"{name} is downloaded. {progress.status}"
