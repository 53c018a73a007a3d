"""Uploads: a form whose text fields can be changed while its files stay byte for byte."""

import re
import secrets
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from proxy.core import jsonio
from proxy.core.errors import bad_request
from proxy.core.jsonio import Json

_MAX_PARTS = 1000
_DISPOSITION = re.compile(rb"^content-disposition\s*:(.*?)\r?$", re.IGNORECASE | re.MULTILINE)
_PARAMETER = re.compile(rb';\s*([\w*-]+)\s*=\s*(?:"(?:[^"\\]|\\.)*+"|[^";]*+)')
# This matches whatever a server might take for the model's name, which only Turnout may give.
_MODEL = re.compile(r"\W*m\W*o\W*d\W*e\W*l(\W*|\[.*)", re.IGNORECASE)


@dataclass
class _FormPart:
    head: bytearray = field(default_factory=bytearray)
    data: list[bytes] = field(default_factory=list)

    def label(self) -> tuple[str, bool]:
        """Returns its name and whether it is a file.

        A label that can be read two ways is refused.
        """
        labels = _DISPOSITION.findall(self.head)
        names = [name.lower() for name in _PARAMETER.findall(labels[0])] if labels else []
        if (
            len(labels) != 1
            or _PARAMETER.sub(b"", labels[0]).strip(b"; \t").lower() != b"form-data"
            or [name for name in names if name.startswith(b"name")] != [b"name"]
        ):
            raise bad_request("each part of the form needs one Content-Disposition, with one name")
        name = parse_options_header(bytes(labels[0]))[1].get(b"name", b"")
        return name.decode(errors="replace"), any(each.startswith(b"filename") for each in names)


class Form:
    def __init__(self, content_type: str, body: bytes) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
        if not boundary:
            raise bad_request("the multipart Content-Type names no boundary")
        # The boundary is new, so that no server can find a part inside what Turnout took for a
        # file.
        self._boundary = secrets.token_hex(16).encode()
        self.content_type = f"multipart/form-data; boundary={self._boundary.decode()}"
        self._parts = [(*part.label(), part) for part in _parse(boundary, body)]
        self.fields: Json = {
            name: b"".join(part.data).decode(errors="replace")
            for name, is_file, part in self._parts
            if not is_file
        }

    def encode(self, fields: Json) -> bytes:
        """The same form with these text fields. Unchanged ones keep their bytes and repeats."""
        kept = {k for k, v in fields.items() if k in self.fields and self.fields[k] == v}
        kept.discard("model")
        parts = [_text_part(name, value) for name, value in fields.items() if name not in kept]
        parts += [
            part
            for name, is_file, part in self._parts
            if (is_file or name in kept) and not _MODEL.fullmatch(name)
        ]
        pieces: list[bytes] = []
        for part in parts:
            head = b"--%b\r\n%b\r\n" % (self._boundary, bytes(part.head))
            pieces += [head, *part.data, b"\r\n"]
        return b"".join([*pieces, b"--%b--\r\n" % self._boundary])


def _text_part(name: str, value: object) -> _FormPart:
    safe_name = name.translate({34: "%22", 13: "%0D", 10: "%0A"})
    head = f'Content-Disposition: form-data; name="{safe_name}"\r\n'.encode()
    return _FormPart(
        bytearray(head), [value.encode() if isinstance(value, str) else jsonio.dumps(value)]
    )


def _parse(boundary: bytes, body: bytes) -> list[_FormPart]:
    parts: list[_FormPart] = []
    name = bytearray()
    value = bytearray()
    ended = []

    def begin_part() -> None:
        if len(parts) == _MAX_PARTS:
            raise bad_request(f"the form has more than {_MAX_PARTS} parts")
        parts.append(_FormPart())

    def end_header() -> None:
        parts[-1].head += name + b": " + value + b"\r\n"
        name.clear()
        value.clear()

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: parts[-1].data.append(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    except FormParserError:
        raise bad_request("the multipart body does not match its boundary") from None
    if not ended:
        raise bad_request("the multipart body ends before its closing boundary")
    return parts
