"""The encodings that a text file may be saved in."""

BOM = "\ufeff"


def encoding_of(content: bytes) -> str:
    """The encoding keeps any byte order mark, so that the text encodes back to the same bytes."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if content.startswith(BOM.encode(encoding)):
            return encoding
    if b"\0" in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"


def decoded(content: bytes) -> str:
    return content.decode(encoding_of(content)).removeprefix(BOM)
