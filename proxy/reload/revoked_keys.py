"""A key that was deleted from the file stops working, even if the file is rejected."""

import contextlib
import re

from proxy.config.document import plain_data
from proxy.config.encoding import encoding_of
from proxy.config.keys import digest, digest_of_written
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.sources import REFERENCE, Sources, Unfilled

_COMMENT = re.compile(r"(?:^|\s)#[^\r\n]*")
_SEPARATORS = re.compile(r"[\s\"',\[\]{}]+")


def without_deleted_keys(config: Config, rejected: bytes) -> Config | None:
    """It goes by the words of the file, which need not be YAML. A key that is among them stays.

    So does the admin's, with which the operator finds out what is wrong.
    None if the file was cut short or is another file, which says nothing about keys.
    """
    text = _COMMENT.sub(" ", rejected.decode(encoding_of(rejected), "replace"))
    if ("clients" if config.clients else "backends") not in text and not _is_a_config(rejected):
        return None
    text = REFERENCE.sub(_filled, text)
    words = set(_SEPARATORS.split(text))
    words |= {word.partition(":")[2] for word in words}  # A key may follow its colon with no space.
    present = {*map(str.lower, words), *(digest(word) for word in words if word.isascii())}

    def stays(key: str) -> bool:
        return key in text if _SEPARATORS.search(key) else digest_of_written(key) in present

    clients = {
        name: client.model_copy(update={"api_key": tuple(filter(stays, client.api_key))})
        for name, client in config.clients.items()
        if client.api_key
    }
    viewer = config.viewer_key if config.viewer_key and stays(config.viewer_key) else None
    return config.model_copy(update={"clients": config.clients | clients, "viewer_key": viewer})


def _is_a_config(content: bytes) -> bool:
    with contextlib.suppress(ConfigError):
        data = plain_data(content, "")
        return isinstance(data, dict) and bool(data.get("backends") or data.get("folders"))
    return False


def _filled(reference: re.Match[str]) -> str:
    with contextlib.suppress(Unfilled):
        text = Sources().fill(reference)
        return _COMMENT.sub(" ", text) if "\n" in text else text
    return ""
