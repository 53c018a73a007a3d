"""The `turnout` command."""

import click

from proxy.cli.check import check
from proxy.cli.demo import demo
from proxy.cli.explain import explain
from proxy.cli.fit import fit
from proxy.cli.gpus import gpus
from proxy.cli.init import init, schema
from proxy.cli.keys import key
from proxy.cli.model_controls import load, logs, unload
from proxy.cli.requests import requests
from proxy.cli.serve import serve
from proxy.cli.status import status
from proxy.cli.toggles import disable, enable, profile, reload
from proxy.cli.usage import usage


@click.group(
    commands=[
        *(serve, demo, init, check, schema, gpus, fit, status, explain),
        *(reload, enable, disable, profile, load, unload, logs, key, usage, requests),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="turnout", prog_name="turnout")
def main() -> None:
    """One OpenAI-compatible URL in front of the model servers on your GPUs."""
