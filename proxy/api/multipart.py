"""Uploads: a form whose text fields can be changed while its files stay byte for byte."""

from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from proxy import jsonio
from proxy.errors import bad_request
from proxy.jsonio import Json

_MAX_PARTS = 1000


@dataclass
class _Part:
    head: bytearray = field(default_factory=bytearray)
    data: list[bytes] = field(default_factory=list)

    @property
    def text_field(self) -> str | None:
        """Its name, unless it is a file."""
        for line in bytes(self.head).split(b"\r\n"):
            name, _, value = line.partition(b":")
            if name.lower() == b"content-disposition":
                options = parse_options_header(value.strip())[1]
                if b"name" in options and b"filename" not in options:
                    return options[b"name"].decode(errors="replace")
        return None


class Form:
    def __init__(self, content_type: str, body: bytes) -> None:
        self._boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
        if not self._boundary:
            raise bad_request("the multipart Content-Type names no boundary")
        self._parts = [(part.text_field, part) for part in _parse(self._boundary, body)]
        self.fields: Json = {
            name: b"".join(part.data).decode(errors="replace") for name, part in self._parts if name
        }

    def encode(self, fields: Json) -> bytes:
        """The same form with these text fields. Unchanged ones keep their bytes and repeats."""
        changed = {k: v for k, v in fields.items() if k not in self.fields or self.fields[k] != v}
        parts = [_text_part(name, value) for name, value in changed.items()]
        parts += [
            part
            for name, part in self._parts
            if name is None or (name in fields and name not in changed)
        ]
        pieces: list[bytes] = []
        for part in parts:
            pieces += [
                b"--",
                self._boundary,
                b"\r\n",
                bytes(part.head),
                b"\r\n",
                *part.data,
                b"\r\n",
            ]
        return b"".join([*pieces, b"--", self._boundary, b"--\r\n"])


def _text_part(name: str, value: object) -> _Part:
    safe_name = name.translate({34: "%22", 13: "%0D", 10: "%0A"})
    head = f'Content-Disposition: form-data; name="{safe_name}"\r\n'.encode()
    return _Part(
        bytearray(head), [value.encode() if isinstance(value, str) else jsonio.dumps(value)]
    )


def _parse(boundary: bytes, body: bytes) -> list[_Part]:
    parts: list[_Part] = []
    name, value, ended = bytearray(), bytearray(), []

    def begin_part() -> None:
        if len(parts) == _MAX_PARTS:
            raise bad_request(f"the form has more than {_MAX_PARTS} parts")
        parts.append(_Part())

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
