"""The types of a message's parts that are not text, and the words that stand in for them."""

IMAGES = ("image_url", "input_image", "image")
VIDEOS = ("video_url", "input_video")
AUDIO = ("input_audio", "audio_url", "audio")
ATTACHMENTS = (*IMAGES, *VIDEOS, *AUDIO, "file")

IMAGE_FOLLOWS = "[The image follows.]"
SYSTEM_OPENS, SYSTEM_CLOSES = "<system-message>\n", "\n</system-message>"


def as_system_text(text: str) -> str:
    """It stands in another role's message, since many templates take only one of the system's."""
    return f"{SYSTEM_OPENS}{text}{SYSTEM_CLOSES}"


def left_out(kind: str) -> str:
    return f"[A part of type {kind} was left out: this model cannot read it.]"
