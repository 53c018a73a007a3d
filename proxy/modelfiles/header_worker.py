"""Reads the GGUF files whose paths come as a JSON list, and prints a line of JSON for each.

It is run as a script. The library maps files into memory, so a file that shrinks meanwhile kills
the process; and it loads numpy, which the proxy has no other use for.
"""

import contextlib
import json
import math
import os
import re
import struct
import sys
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

_LONGEST_KEPT = 1024  # No list or text is kept at a greater length than this.
_LONGEST_LIST = 4_000_000
_LARGEST_REMEMBERED = 16 << 20
_WANTED_TEXTS = ("general.architecture", "general.type")
_TEMPLATE = "tokenizer.chat_template"
_LONGEST_TEMPLATE = 64 << 10
_GAP = 64 << 10
_SAMPLES = 64
_MOST_HOLES = 16
_TABLE = re.compile(r"embd|^output\.")
_DENSE_FEED_FORWARD = re.compile(r"\.ffn_(?:up|down|gate)\.")
_length_at = struct.Struct("<Q").unpack_from
_vocabularies: dict[int, bytes] = {}


class _HeaderReader(GGUFReader):
    """Unchanged, the library makes arrays for every token, which takes seconds for each file."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        return np.frombuffer(self.data.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
            if count > _LONGEST_KEPT:
                size = 12 + self._size_of_list(orig_offs + 12, GGUFValueType(kind), count)
                # Only its length is kept.
                return size, [np.array([count])], [0], [GGUFValueType.INT64]
        return super()._get_field_parts(orig_offs, raw_type)

    def _size_of_list(self, start: int, kind: GGUFValueType, count: int) -> int:
        if kind != GGUFValueType.STRING:
            return count * int(np.dtype(self.gguf_scalar_to_np[kind]).itemsize)
        data = self.data.data
        end = start
        known = _vocabularies.get(count)
        # The models of one family have the same list.
        if known and bytes(data[start : start + len(known)]) == known:
            return len(known)
        if count > _LONGEST_LIST:
            raise ValueError("a list in it is longer than any vocabulary")
        for _ in range(count):
            end += 8 + _length_at(data, end)[0]
        if end - start < _LARGEST_REMEMBERED:
            _vocabularies[count] = bytes(data[start:end])
        return end - start

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """It sizes tensors by their offsets, which also works for kinds that the library lacks."""
        self.sizes: dict[str, int] = {}
        self.starts: dict[str, int] = {}  # in the file, from the last to the first
        self.end = 0
        following = None
        for field in sorted(fields, key=lambda field: -int(field.parts[-1][0])):
            shape, kind, offset = (part.tolist() for part in field.parts[-3:])
            if following is None:
                values, size = GGML_QUANT_SIZES.get(kind[0], (1, 0))
                following = offset[0] + math.prod(shape) * size // values
                self.end = int(start_offs) + following
            self.sizes[field.name] = following - offset[0]
            following = offset[0]
            self.starts[field.name] = int(start_offs) + offset[0]


def _holes(file: BinaryIO, start: int) -> Iterator[int]:
    """Where the file system knows that nothing was written."""
    with contextlib.suppress(OSError, AttributeError):
        for _ in range(_MOST_HOLES):
            yield (start := os.lseek(file.fileno(), start, os.SEEK_HOLE))
            start = os.lseek(file.fileno(), start, os.SEEK_DATA)


def _has_a_gap(file: BinaryIO, reader: _HeaderReader) -> bool:
    """Downloaders give a file its whole size at once, and fill it in later and in any order."""
    names = list(reader.starts)[::-1]
    starts = list(reader.starts.values())[::-1]

    def is_zero(start: int, size: int = _GAP) -> bool:
        file.seek(start)
        return not file.read(min(size, reader.end - start)).strip(b"\0")

    def is_meant(position: int) -> bool:
        """A table's spare rows, an unused expert and a layer that a merge has silenced are zero."""
        at = bisect_right(starts, position) - 1
        name = names[at]
        start = starts[at]
        size = reader.sizes[names[at]]
        if start + size < reader.end and is_zero(start + size - 512, 1024):
            return False  # The zeros run on into the next tensor.
        if _TABLE.search(name):
            return position > start + size * 0.95
        return "_exps" in name or (at > 0 and is_zero(start) and not is_zero(start - 512, 512))

    if not names or (length := reader.end - starts[0] - _GAP) <= 0:
        return False
    positions = [starts[0] + length * n // _SAMPLES for n in range(_SAMPLES + 1)]
    positions += [each for each in _holes(file, starts[0]) if each <= reader.end - _GAP]
    zeros = [position for position in positions if is_zero(position)]
    if len(zeros) == len(positions):  # It has no weights at all, which is a lack if it has layers.
        return any("norm" in name for name in names)
    return not all(map(is_meant, zeros))


def _fingerprint(file: BinaryIO, reader: _HeaderReader) -> int:
    """It samples the weights, since fine-tunes of one model have the same size."""
    checksum = reader.end & 0xFFFFFFFF
    for number in range(_SAMPLES):
        file.seek(reader.end * number // _SAMPLES)
        checksum = zlib.crc32(file.read(256), checksum)
    return checksum


def _described(path: str, *, is_whole: bool) -> dict[str, Any]:
    with open(path, "rb") as file:  # noqa: PTH123
        if file.read(4) != b"GGUF":
            return {"problem": "it does not begin as a GGUF file does"}
    reader = _HeaderReader(path)
    if is_whole and reader.end > len(reader.data):
        return {"problem": f"it has only {len(reader.data) * 100 // reader.end}% of its bytes"}
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if is_whole and _has_a_gap(file, reader):
            return {"problem": "some of its weights are missing, as in an unfinished download"}
        fingerprint = _fingerprint(file, reader)
    short = (f for f in reader.fields.values() if all(len(p) <= _LONGEST_KEPT for p in f.parts))
    fields = {field.name: field.contents() for field in short if field.data and _is_wanted(field)}
    if template := reader.fields.get(_TEMPLATE):
        fields[_TEMPLATE] = bytes(template.parts[-1][:_LONGEST_TEMPLATE]).decode(errors="replace")
    experts = sum(size for name, size in reader.sizes.items() if "_exps" in name)
    ranks = any(name.startswith("cls.") for name in reader.sizes)
    return {
        "fields": fields,
        "size": sum(reader.sizes.values()),
        "fingerprint": fingerprint,
        "experts": experts,
        "ranks": ranks,
        "feed_forward": sum(
            n for name, n in reader.sizes.items() if _DENSE_FEED_FORWARD.search(name)
        ),
        "input_table": reader.sizes.get("token_embd.weight", 0),
        "layer_tables": reader.sizes.get("per_layer_token_embd.weight", 0),
        "has_output": "output.weight" in reader.sizes,
    }


def _is_wanted(field: ReaderField) -> bool:
    return GGUFValueType.STRING not in field.types or field.name in _WANTED_TEXTS


def main() -> None:
    for path in json.load(sys.stdin):
        try:
            answer = _described(path, is_whole="--header-only" not in sys.argv)
        except OSError as error:
            answer = {"problem": f"it cannot be read ({error.strerror})"}
        except Exception:  # A damaged header can make the library raise anything.
            answer = {"problem": "its header is cut short or damaged"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
