"""The kinds of value in routes.yaml, read from text as people type them."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from proxy.core.addresses import ip_address

KeyPath = tuple[str | int, ...]

# The spellings of a request's output limit, in llama.cpp's order of precedence.
LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")

DAY = 86400
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_HOST = re.compile(rb"[\w-]+(\.[\w-]+)*\.?|[0-9a-f:.]*:[0-9a-f:.]*(%.+)?")  # a name, or IPv6
_POWERS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: its likely spelling, or the choices."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7):
        return f"did you mean `{names[close[0]]}`?"
    return f"choose from: {', '.join(names.values())}" if names else "none is defined"


def missing_space(key: str) -> str:
    """What follows the colon is not repeated: it may be a key."""
    return f"a space is missing after the colon; write `{key}: …`"


def _text(value: object, wanted: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected {wanted}")
    return str(value).strip()


def parse_duration(value: object) -> float:
    text = _text(value, "a duration such as 30s or 5m").lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, text)
    if not re.fullmatch(f"(?:{part})+", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"`{value}` is not a duration; write it like 500ms, 30s, 5m or 1h")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def _positive_duration(value: object) -> float:
    if (seconds := parse_duration(value)) <= 0:
        raise ValueError("must be longer than 0s")
    return seconds


def _duration_or_off(value: object) -> float:
    return 0 if str(value).lower() in ("off", "no", "false", "never") else parse_duration(value)


def _folder_or_off(value: object) -> str:
    text = _text(value, "a folder, or off")
    if "\0" in text:
        raise ValueError("a folder's name cannot hold a null character")
    if text.lower() in ("off", "no", "false", "none"):
        return "off"
    return "auto" if text.lower() in ("", "auto", "on", "yes", "true") else text


def parse_size(value: object) -> int:
    text = _text(value, "a size such as 4GiB").lower()
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b|i)?|(b))?", text)
    if not match:
        raise ValueError(f"`{value}` is not a size; write it like 512MiB or 1.5GiB")
    amount, prefix, in_bytes = match.groups()
    if not prefix and not in_bytes and 0 < float(amount) < _POWERS["m"]:
        raise ValueError(f"`{value}` needs a unit: write {amount}GiB or {amount}MiB")
    return int(float(amount) * _POWERS[prefix or ""])


def _size_or_auto(value: object) -> int | None:
    return None if str(value).strip().lower() == "auto" else parse_size(value)


def _moment(value: object) -> datetime:
    """A moment with no zone is in this machine's time."""
    text = _text(value, "a time")
    try:
        return datetime.fromisoformat(text.upper()).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(f"`{text}` is not a time; write it like 2027-01-04T18:00:00Z") from None


def format_moment(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_seconds(seconds: int) -> str:
    """Writes a duration in the form 1h5m0s."""
    hours = seconds // 3600
    minutes = seconds // 60 % 60
    return f"{hours}h" * (hours > 0) + f"{minutes}m" * (seconds >= 60) + f"{seconds % 60}s"


def format_size(size: int) -> str:
    if abs(size) >= _POWERS["g"]:
        return f"{size / _POWERS['g']:.1f} GiB"
    if abs(size) >= _POWERS["m"] or size == 0:
        return f"{size / _POWERS['m']:.0f} MiB"
    return f"{size} bytes"


def parse_tokens(value: object) -> int:
    text = re.sub(r"(?<=\d)[,_ ](?=\d{3}(?!\d))", "", _text(value, "a number of tokens").lower())
    match = re.fullmatch(rf"(\d+)(?:\.0)?|{_NUMBER}\s*([km])", text)
    tokens = match and int(match[1] or float(match[2]) * _POWERS[match[3]])
    if not tokens:
        raise ValueError(f"`{value}` is not a number of tokens; write it like 32768 or 32K")
    return tokens


class ThinkingBudget(NamedTuple):
    tokens: int | None = None
    seconds: float | None = None


def _thinking_budget(value: object) -> ThinkingBudget:
    """`2m` is minutes, and `2M` is tokens."""
    if isinstance(value, ThinkingBudget):
        return value
    text = _text(value, "a number of tokens, or a time")
    try:
        if text == "0":
            return ThinkingBudget(tokens=0)
        if re.fullmatch(r"[\d.,_ ]+[kKM]?", text):
            return ThinkingBudget(tokens=parse_tokens(text))
        seconds = parse_duration(text)
    except ValueError:
        hint = "write tokens like 2000 or 2K, or a time like 20s or 2m"
        raise ValueError(f"`{value}` is not a thinking budget; {hint}") from None
    return ThinkingBudget(seconds=seconds) if seconds else ThinkingBudget(tokens=0)


def file_path(text: str) -> Path:
    """`~name` stays as it is when there is no such user, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def name_pattern(name: str) -> re.Pattern[str]:
    """`*` stands for any text; nothing else is special."""
    first, *rest = map(re.escape, name.split("*"))
    # Each middle piece takes its first match for good, so that a long name cannot backtrack.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    return re.compile(f"{first}{middle}.*{rest[-1]}" if rest else first, re.DOTALL)


def parse_url(value: object) -> str:
    text = _text(value, "a URL")
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        usable = parts.scheme in ("http", "https") and _HOST.fullmatch(host) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        # The value is not repeated: it may hold a password.
        raise ValueError("this is not a usable URL; write it like http://127.0.0.1:8080")
    return url.rstrip("/")


def _server_root(value: object) -> str:
    url = parse_url(str(value).replace(":{port}", ":65535"))
    url = url.replace(":65535", ":{port}") if ":{port}" in str(value) else url
    if "?" in url or "#" in url:
        raise ValueError("leave out the ? or # and what follows it; a key goes in `api_key`")
    return re.sub(r"/v1(/chat/completions|/models)?$", "", url)


def _valkey_url(value: object) -> str:
    text = _text(value, "a URL")
    scheme, _, rest = text.rpartition("://")
    scheme = scheme.lower().replace("redis", "valkey") or "valkey"
    try:
        path = urlsplit(parse_url(rest)).path
    except ValueError:
        path = None
    if scheme not in ("valkey", "valkeys") or path is None or not re.fullmatch(r"/?[0-9]*", path):
        raise ValueError(
            "this is not a usable URL; write it like valkey://HOST:6379, "
            "with any / or # in a password as %2F or %23"
        )
    return f"{scheme}://{rest}"


def _origin(value: object) -> str:
    """Gives an origin as browsers send it, with no path and no port that is the scheme's own."""
    text = _text(value, "an origin").lower().rstrip("/")
    if text != "*" and not re.fullmatch(r"[a-z][\w+.-]*://[^/\s*]+", text):
        raise ValueError(f'`{value}` is not an origin; write it like http://localhost:3000, or "*"')
    return text.removesuffix(":443" if text.startswith("https:") else ":80")


def _secret(value: object) -> str:
    key = _text(value, "a key")
    if not key:
        raise ValueError("the key is empty; set it, or remove the line")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key travels in an HTTP header, so it must be printable ASCII")
    return key


class Address(NamedTuple):
    host: str
    port: int


def parse_address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    text = _text(value, "HOST:PORT").removeprefix("http://").rstrip("/")
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"`{value}` is not an address; write it like 127.0.0.1:4000")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def _mac(value: object) -> str:
    text = _text(value, "a MAC address")
    if not re.fullmatch("[0-9a-f]{12}", digits := re.sub(r"[\s:.-]", "", text.lower())):
        raise ValueError(
            f"`{text}` is not a MAC address; write it like 02:00:00:aa:bb:cc, "
            "or give a command as {command: …}"
        )
    return digits


def _packet_address(value: object) -> Address:
    """The port is 9 unless it is given."""
    text = _text(value, "ADDRESS:PORT")
    has_port = text.count(":") == 1 or "]:" in text
    host, _, port = text.rpartition(":") if has_port else (text, "", "9")
    host = host.strip("[]").lower()
    is_a_host = _HOST.fullmatch(host.encode(errors="replace")) and (
        ip_address(host) or not host.replace(".", "").isdecimal()
    )
    if not (is_a_host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"`{text}` is not an address; write it like 192.168.1.255:9")
    return Address(host, int(port))


def _squashed(word: str) -> str:
    return re.sub(r"[\s._-]", "", word.lower())


def one_of(*choices: str, **synonyms: str) -> BeforeValidator:
    """Accept a fixed word in any letter case, with or without dots and dashes."""
    spellings = {_squashed(choice): choice for choice in choices} | synonyms

    def pick(value: object) -> str:
        word = _text(value, f"one of: {', '.join(choices)}")
        if _squashed(word) not in spellings:
            raise ValueError(f"`{word}` is not allowed here; {did_you_mean(word, choices)}")
        return spellings[_squashed(word)]

    words = Annotated[str, WithJsonSchema({"enum": [*choices, *synonyms]})]
    return BeforeValidator(pick, json_schema_input_type=words)


def _with_numeric_limits(parameters: dict[str, Any]) -> dict[str, Any]:
    written = [name for name in LIMIT_FIELDS if isinstance(parameters.get(name), str)]
    return parameters | {name: parse_tokens(parameters[name]) for name in written}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _written(parse: Callable[[object], object]) -> BeforeValidator:
    """A number, or text with a unit."""
    return BeforeValidator(parse, json_schema_input_type=str | float)


OneOrMore = BeforeValidator(_as_list)
Duration = Annotated[float, _written(_positive_duration)]
DurationOrOff = Annotated[float, _written(_duration_or_off)]
FolderOrOff = Annotated[str, BeforeValidator(_folder_or_off, json_schema_input_type=str | bool)]
Size = Annotated[int, _written(parse_size)]
SizeOrAuto = Annotated[int | None, _written(_size_or_auto)]
Moment = Annotated[datetime, BeforeValidator(_moment, json_schema_input_type=str)]
Tokens = Annotated[int, _written(parse_tokens)]
TokensOrTime = Annotated[ThinkingBudget, _written(_thinking_budget)]
WebOrigin = Annotated[str, BeforeValidator(_origin)]
Url = Annotated[str, BeforeValidator(parse_url)]
ValkeyUrl = Annotated[str, BeforeValidator(_valkey_url)]
ServerRoot = Annotated[str, BeforeValidator(_server_root)]
Secret = Annotated[str, BeforeValidator(_secret)]
Listen = Annotated[Address, _written(parse_address)]
Mac = Annotated[str, BeforeValidator(_mac)]
PacketAddress = Annotated[Address, BeforeValidator(_packet_address, json_schema_input_type=str)]
Names = Annotated[tuple[str, ...], OneOrMore]
Parameters = Annotated[dict[str, Any], AfterValidator(_with_numeric_limits)]
