"""Reading a few metrics out of another program's Prometheus page."""

import math
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples(page: str, prefixes: tuple[str, ...]) -> Iterator[Sample]:
    """The finite samples whose names start with a prefix. Broken lines are passed over."""
    # Pages run to thousands of lines and the parser is slow, so it sees only ours.
    for line in page.splitlines():
        if not line.startswith(prefixes):
            continue
        try:
            families = list(text_string_to_metric_families(line))
        except ValueError:
            continue
        for family in families:
            yield from (sample for sample in family.samples if math.isfinite(sample.value))
