"""Images that an engine cannot load. Decoding is slow, so these repairs belong on a thread."""

import base64
import io
import threading
from collections import OrderedDict
from hashlib import sha256

from PIL import Image, ImageOps

from proxy.chat.parts import ATTACHMENTS
from proxy.chat.repairs.content import with_parts
from proxy.chat.repairs.messages import Messages, text_part
from proxy.core.jsonio import Json, as_object

_READ_BY_EVERY_ENGINE = ("PNG", "JPEG")
# Pillow knows more, but would hand some of those to other programs.
_OPENED = (*_READ_BY_EVERY_ENGINE, "WEBP", "GIF", "BMP", "TIFF", "AVIF", "ICO")
_MOST_PIXELS = 50_000_000
_MOST_LOSSLESS_PIXELS = 4_000_000
_REMEMBERED_CHARACTERS = 64 << 20
_CHARACTERS_OF_AN_ENTRY = 1000
_AS_IT_IS = "as it is"
_UNREADABLE = "unreadable"
_NOTE = "[An {} could not be read. Tell the user if it matters.]"
_ABOUT_AN_IMAGE = _NOTE.format("image was left out here, since its file")
_ABOUT_ONE_OF_THEM = _NOTE.format("attachment was left out here, since it or another earlier one")


class _Conversions:
    """Every turn brings the earlier images again, so each is converted once."""

    def __init__(self) -> None:
        self._known = OrderedDict[bytes, str]()
        self._size = 0
        self._lock = threading.Lock()

    def of(self, url: str) -> str:
        key = sha256(url.encode(errors="replace")).digest()
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        converted = _converted(url)
        with self._lock:
            self._size += (len(converted) + _CHARACTERS_OF_AN_ENTRY) * (key not in self._known)
            self._known[key] = converted
            while self._size > _REMEMBERED_CHARACTERS:
                self._size -= len(self._known.popitem(last=False)[1]) + _CHARACTERS_OF_AN_ENTRY
        return converted


_conversions = _Conversions()


def _converted(url: str) -> str:
    label, _, text = url.partition(",")
    try:
        content = base64.b64decode(f"{text}==".replace("-", "+").replace("_", "/"))
        with Image.open(io.BytesIO(content), formats=_OPENED) as image:
            if image.width * image.height > _MOST_PIXELS:
                return _UNREADABLE
            image.load()
            kind = image.format or ""
            if kind not in _READ_BY_EVERY_ENGINE or image.mode == "CMYK":
                kind, content = _saved(image)
    except Exception:  # A damaged file can make a decoder raise anything.
        return _UNREADABLE
    plain = f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"
    return _AS_IT_IS if plain == f"{label},{text}" else plain


def _saved(image: Image.Image) -> tuple[str, bytes]:
    """The image is laid on white, since engines drop transparency and would show black on black."""
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    file = io.BytesIO()
    flat = Image.new("RGB", upright.size, "white")
    flat.paste(upright, mask=upright)
    kind = "PNG" if image.width * image.height <= _MOST_LOSSLESS_PIXELS else "JPEG"
    flat.save(file, kind, compress_level=3, quality=92)
    return kind, file.getvalue()


def _embedded_url(part: Json) -> str | None:
    image = part.get("image_url") if part.get("type") == "image_url" else None
    url = as_object(image).get("url", image)
    return url if isinstance(url, str) and not url.startswith(("http", "file:")) else None


def image_format(messages: Messages) -> Messages:
    """Even a new image becomes a note if it is unreadable, since clients send it for good."""

    def readable(part: Json) -> Json:
        if (url := _embedded_url(part)) is None:
            return part
        converted = _conversions.of(url if url.startswith("data:") else f",{url}")
        if converted == _UNREADABLE:
            return text_part(_ABOUT_AN_IMAGE)
        if converted == _AS_IT_IS:
            return part
        return {**part, "image_url": {**as_object(part["image_url"]), "url": converted}}

    return [with_parts(message, readable) for message in messages]


def without_unchecked_media(messages: Messages) -> Messages:
    """Turnout fetches no address and decodes no sound, so it cannot tell which of them failed."""

    def checked(part: Json) -> Json:
        is_unchecked = part.get("type") in ATTACHMENTS and _embedded_url(part) is None
        return text_part(_ABOUT_ONE_OF_THEM) if is_unchecked else part

    return [with_parts(message, checked) for message in messages]
