"""A text that arrives in pieces."""


class GrowingText(bytearray):
    """A list of tokens would take fifteen times the memory, in every open stream."""

    __slots__ = ()

    def add(self, text: str) -> None:
        self.extend(text.encode("utf-8", "surrogatepass"))

    @property
    def text(self) -> str:
        return self.decode("utf-8", "surrogatepass")
