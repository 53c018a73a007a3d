"""What `${…}` in the file is filled in from: the environment, and other files."""

import errno
import os
import re
import stat
from pathlib import Path

from proxy.config.encoding import decoded
from proxy.config.values import file_path, format_size
from proxy.core.descriptors import is_shortage

REFERENCE = re.compile(
    r"\$(?P<escaped>\$?)\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?|file:(?P<file>[^}]+))\}"
)
_LARGEST_FILE = 1 << 20

Contents = dict[Path, bytes | None]  # None for a file that cannot be read


def read_small_file(path: Path) -> bytes:
    """A pipe or a device could keep the reader for ever."""
    if not stat.S_ISREG((facts := path.stat()).st_mode):
        raise OSError(errno.EINVAL, "it is not a plain file")
    if facts.st_size > _LARGEST_FILE:
        raise OSError(errno.EFBIG, f"it is over {format_size(_LARGEST_FILE)}")
    return path.read_bytes()


class Unfilled(ValueError):
    """A reference could not be filled in. The message has the cause and the fix."""


class Empty(Unfilled):
    pass


class Sources:
    """The variables and files that one reading of the config draws on."""

    def __init__(self) -> None:
        # Each is kept as it was found, so that it can be watched for changes.
        self.files: Contents = {}

    def fill(self, reference: re.Match[str]) -> str:
        if reference["escaped"]:
            return reference[0][1:]
        if reference["file"]:
            return self._text_of(reference["file"].strip())
        value: str | None = os.environ.get(reference["name"]) or reference["default"]
        if value is None:
            message = f"the variable {reference['name']} is not set"
            raise Unfilled(f"{message}; export it, or write the value here")
        return value

    def _text_of(self, name: str) -> str:
        self.files[path := file_path(name)] = None
        try:
            self.files[path] = content = read_small_file(path)
            text = decoded(content).strip()
        except OSError as error:
            if is_shortage(error):  # A shortage of descriptors says nothing about the file.
                raise
            raise Unfilled(f"the file {name} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise Unfilled(f"the file {name} is not text; save it as UTF-8")
        if all(line.lstrip()[:1] in ("", "#") for line in text.splitlines()):
            raise Empty(f"the file {name} is empty, but for any comments; put the value in it")
        return text
