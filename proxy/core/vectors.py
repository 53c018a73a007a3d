"""Embeddings as lists of numbers, and in the base64 that OpenAI's API also has."""

import base64
import math
from array import array


def numbers_of(vector: object) -> list[float]:
    """Raises ValueError."""
    if isinstance(vector, str):
        return array("f", base64.b64decode(vector)).tolist()
    if not isinstance(vector, list):
        raise ValueError("it is no list")
    return vector


def as_base64(numbers: list[float]) -> str:
    """Raises TypeError."""
    return base64.b64encode(array("f", numbers)).decode()


def shortened(numbers: list[float], dimensions: int | None) -> list[float]:
    """Returns the first numbers, scaled to a length of 1. Raises TypeError and OverflowError."""
    if dimensions is None or len(numbers) <= dimensions:
        return numbers
    length = math.hypot(*(kept := numbers[:dimensions])) or 1
    return [each / length for each in kept]
