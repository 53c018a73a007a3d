"""What the images and recordings in a conversation ask of a model."""

import re

from proxy.chat.parts import AUDIO, IMAGES
from proxy.chat.repairs.content import newest_turn
from proxy.chat.repairs.messages import Messages
from proxy.chat.repairs.table import NO_MEDIA, NOT_MULTIMODAL
from proxy.config.capabilities import Capability
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

_PARTS = {Capability.VISION: IMAGES, Capability.AUDIO: AUDIO}
# These words mark a refusal of only some media, for their type or their number.
_OF_SOME = re.compile(r"At most [1-9]|(?:image|audio)(?:/|.(?:format|type|url))", re.IGNORECASE)
_REFUSALS = {
    need: re.compile(f"{NO_MEDIA.format(word)}|{NOT_MULTIMODAL}", re.IGNORECASE)
    for need, word in ((Capability.VISION, "image"), (Capability.AUDIO, "audio"))
}


def needed_for(messages: Messages) -> tuple[Capability, ...]:
    lists = [each for message in messages if type(each := message.get("content")) is list]
    if not lists:  # Most requests have nothing but text.
        return ()
    kinds = [part.get("type") for content in lists for part in objects_in(content)]
    return tuple(need for need, parts in _PARTS.items() if any(each in kinds for each in parts))


def sources_in(messages: Messages) -> list[str]:
    """Each is a link, a data URL or base64."""
    lists = (each for message in messages if type(each := message.get("content")) is list)
    media = (
        as_object(part.get(str(part.get("type")))) for each in lists for part in objects_in(each)
    )
    return [str(each.get("url") or each.get("data")) for each in media if each]


def has_links(messages: Messages) -> bool:
    return any(
        each[:8].lower().startswith(("http:", "https:", "file:")) for each in sources_in(messages)
    )


def needed_for_the_newest_turn(messages: Messages) -> tuple[Capability, ...]:
    """No repair ever leaves out the media of the newest turn."""
    return needed_for(messages[newest_turn(messages) :])


def lacks_shown_by(refusal: str, body: Json, messages: Messages) -> list[Capability]:
    """Returns what a refusal shows the model to lack. Words that it only quotes do not count."""
    if _OF_SOME.search(refusal):
        return []
    found = ((each, _REFUSALS[each].search(refusal)) for each in needed_for(messages))
    return [each for each, words in found if words and words[0].encode() not in jsonio.dumps(body)]
