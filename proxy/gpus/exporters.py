"""Cards on other machines, from the page of a Prometheus exporter."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.core import promtext
from proxy.gpus.cards import Card

_MIB = 1 << 20
_TIMEOUT = 5


@dataclass
class _Series:
    """All that a page says about one card."""

    labels: dict[str, str] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)

    def index(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isdecimal() else None


def _by_card(page: str, prefix: str, card_label: str) -> dict[str, _Series]:
    cards: dict[str, _Series] = defaultdict(_Series)
    for sample in promtext.samples(page, (prefix,)):
        labels = {name.lower(): value for name, value in sample.labels.items()}
        series = cards[labels.get(card_label, "")]
        series.labels |= labels
        series.values[sample.name.removeprefix(prefix)] = int(sample.value)
    return cards


def _dcgm(page: str, url: str) -> Iterator[Card]:
    for uuid, series in _by_card(page, "DCGM_FI_DEV_FB_", "uuid").items():
        mib = series.values
        parts = [mib.get("FREE"), mib.get("USED"), mib.get("RESERVED", 0)]
        total = mib.get("TOTAL") or (0 if None in parts else sum(filter(None, parts)))
        yield Card(
            "nvidia",
            uuid=canonical_uuid(uuid),
            pci=canonical_pci(series.labels.get("pci_bus_id", "")),
            product=series.labels.get("modelname"),
            index=series.index("gpu"),
            total=total * _MIB or None,
            free=mib["FREE"] * _MIB if "FREE" in mib else None,
            exporter=url,
        )


def _nvidia_smi(page: str, url: str) -> Iterator[Card]:
    cards = _by_card(page, "nvidia_smi_", "uuid")
    # After a failed collection the exporter may go on showing old values.
    fresh = cards.pop("", _Series()).values.get("last_collect_success", 1)
    for uuid, series in cards.items():
        yield Card(
            "nvidia",
            uuid=canonical_uuid(uuid),
            pci=canonical_pci(series.labels.get("pci_bus_id", "")),
            product=series.labels.get("name"),
            index=series.index("index"),
            total=series.values.get("memory_total_bytes"),
            free=series.values.get("memory_free_bytes") if fresh else None,
            exporter=url,
        )


def _node_exporter(page: str, url: str) -> Iterator[Card]:
    for name, series in _by_card(page, "node_drm_", "card").items():
        # It writes 0 for a file that it could not read.
        total = series.values.get("memory_vram_size_bytes") or None
        used = series.values.get("memory_vram_used_bytes")
        yield Card(
            "amd",
            uuid=canonical_uuid(series.labels.get("unique_id", "")),
            drm_card=name,
            total=total,
            free=max(total - used, 0) if total and used is not None else None,
            exporter=url,
        )


def cards_on_page(page: str, url: str) -> list[Card]:
    return [*_dcgm(page, url), *_nvidia_smi(page, url), *_node_exporter(page, url)]


class ExporterReader:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"the exporter at {parts.netloc.rpartition('@')[2]}"
        self._url = url
        self._page_url = url if parts.path else f"{url}/metrics"
        self._http: Any = None

    def read(self, *, urgent: bool = False) -> list[Card]:
        import httpx  # It is slow to import, and most set-ups have no exporter.

        if self._http is None:
            no_idle_sockets = httpx.Limits(max_keepalive_connections=0)
            self._http = httpx.Client(trust_env=False, timeout=_TIMEOUT, limits=no_idle_sockets)
        try:
            response = self._http.get(self._page_url)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise OSError(str(error) or type(error).__name__) from error
        if response.status_code != 200:
            raise OSError(f"it answered HTTP {response.status_code}")
        return cards_on_page(response.text, self._url)
