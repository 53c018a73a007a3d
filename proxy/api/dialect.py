"""What one client API adds to the shared pipeline: a reader, a writer and a shape of error."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar

from proxy.api import openai_errors
from proxy.api.bodies import json_object
from proxy.config.schema import Config, Limits
from proxy.errors import ApiError
from proxy.fleet.catalog import Route
from proxy.jsonio import Json
from proxy.log import Hints
from proxy.relay.call import Call
from proxy.relay.channel import JSON, Channel
from proxy.relay.exchange import Exchange, Services
from proxy.relay.job import Job
from proxy.relay.meter import Meter


class Dialect(ABC):
    """One instance serves one request."""

    is_work: ClassVar[bool] = True  # whether it counts toward a client's `max_concurrent`

    def __init__(self, path: str, channel: Channel, meter: Meter, hints: Hints) -> None:
        self.upstream_path = path
        self.content_type = JSON
        self.encode_form: Callable[[Json], bytes] | None = None
        self.channel = channel
        self.meter = meter
        self.hints = hints

    def read(self, content: bytes, headers: Mapping[str, str], limits: Limits) -> Json:
        """The body to send upstream, or an ApiError that names the field at fault."""
        return self.translate(json_object(content, limits), limits)

    @abstractmethod
    def translate(self, body: Json, limits: Limits) -> Json: ...

    @abstractmethod
    def job(self, call: Call, route: Route) -> Job: ...

    def answer(
        self, services: Services, config: Config, call: Call, route: Route
    ) -> Awaitable[None]:
        """Leaves the reply on the channel, or raises ApiError."""
        return Exchange(services, config, route, lambda r: self.job(call, r), self.meter).run()

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return openai_errors.error_body(error)

    def error_frame(self, error: ApiError) -> bytes:
        return openai_errors.error_frame(error)
