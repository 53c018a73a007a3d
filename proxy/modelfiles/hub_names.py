"""The name of a model on the Hugging Face hub, in the forms that people and Ollama write."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from proxy.modelfiles.folders import place_of, quantisation_of, stem_of

_NAME = re.compile(
    r"(?:https?://[^/]+/|hf://|[\w-]+(?:\.[\w-]+)+/(?=[^/]+/[^/]))?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<tag>\S+)|/(?:blob|resolve)/main/(?P<file>[^?]+)(?:\?.*)?|/tree/main/?|/)?",
    re.ASCII,
)
_LONGEST = 1000


class HubName(NamedTuple):
    repository: str
    tag: str = ""  # This is a quantisation, or a file's name.

    @classmethod
    def of(cls, text: str) -> "HubName | None":
        if len(text) > _LONGEST or not (found := _NAME.fullmatch(text.strip())):
            return None
        tag = (found["tag"] or unquote(found["file"] or "")).removesuffix(":latest")
        return cls(found["repository"], "" if tag == "latest" else tag)

    def holds(self, path: str) -> bool:
        """Whether a file on this machine lies in a folder that is named after the repository."""
        return f"/{self.repository}/".lower() in "/".join(place_of(path)).lower()

    def among(self, paths: Iterable[str]) -> list[str]:
        """Returns those that its tag means. `Q4_K_XL` also finds `UD-Q4_K_XL`."""
        paths = list(paths)
        tag = self.tag.lower()
        if tag.endswith(".gguf"):
            tag = stem_of(PurePosixPath(tag).name)
        exact = [p for p in paths if tag in (quantisation_of(p).lower(), stem_of(p).lower())]
        ending = re.compile(rf"(?:^|[-._]){re.escape(tag)}$")
        return (exact or [p for p in paths if ending.search(stem_of(p).lower())]) if tag else paths
