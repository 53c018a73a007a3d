"""The `turnout` command."""

import gc
from importlib import import_module

import click

_MODULE_OF = {
    **{name: name for name in ("serve", "demo", "init", "check", "gpus", "fit", "status")},
    **{
        name: name
        for name in ("explain", "usage", "requests", "models", "pull", "launch", "service")
    },
    **dict.fromkeys(("reload", "enable", "disable", "profile"), "toggles"),
    **dict.fromkeys(("load", "unload", "logs"), "model_controls"),
    "schema": "init",
    "key": "keys",
}


class _Commands(click.Group):
    """A command is imported only when it is run, so that `status` does not load the server."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF:
            for name in _MODULE_OF:  # Click suggests a spelling from those that were added.
                self.add_command(click.Command(name))
            return None
        # What imports make lives as long as the process, so collecting among it only costs time.
        gc.disable()
        module = import_module(f"proxy.cli.{_MODULE_OF[cmd_name]}")
        gc.freeze()
        gc.enable()
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="turnout", prog_name="turnout")
def main() -> None:
    """One OpenAI-compatible URL in front of the model servers on your GPUs."""
