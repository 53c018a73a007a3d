"""A Record as OpenTelemetry spans, with no text. Its libraries are an extra, which this imports."""

import os
import time
from collections.abc import Mapping
from importlib.metadata import entry_points, version
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode

from proxy.core.errors import UNKNOWN_MODEL
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.relay.record import Attempt, Record

_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"), "chat"),
    **dict.fromkeys(
        ("/v1/completions", "/api/generate", "/completion", "/infill"), "text_completion"
    ),
    **dict.fromkeys(("/v1/embeddings", "/api/embed", "/api/embeddings"), "embeddings"),
    "/v1/rerank": "rerank",
}
_PASSED_ON = ("traceparent", "tracestate")  # Baggage is not passed on, since it can hold anything.


def _exporters() -> list[SpanExporter]:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    installed = entry_points(group="opentelemetry_traces_exporter")
    found = []
    for name in map(str.strip, (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        if name == "otlp":
            name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
        if name in installed.names:
            found.append(installed[name].load()())
        else:
            package = f"opentelemetry-exporter-{name.replace('_', '-')}"
            logger.warning(
                "no traces go to the exporter %s; it needs: pip install %s", name, package
            )
    return found


def _as_nanoseconds(moment: float) -> int:
    return time.time_ns() + int((moment - time.monotonic()) * 1e9)


def _set(span: Span, attributes: Json) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value})


def _end(span: Span, moment: float, error: str | None) -> None:
    if error:  # Only its kind is given, since a message can quote the prompt.
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_as_nanoseconds(moment))


class Tracing:
    def __init__(self) -> None:
        own = Resource.create({"service.name": "turnout", "service.version": version("turnout")})
        resource = own.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in _exporters():
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("turnout", version("turnout"))
        self._open: dict[Record, tuple[Span, dict[Attempt, Span]]] = {}

    def close(self) -> None:
        """It blocks until the last spans are sent."""
        self._provider.shutdown()

    def begin(self, record: Record, headers: Mapping[str, str]) -> None:
        request = self._tracer.start_span("POST", propagate.extract(headers), SpanKind.SERVER)
        attempts: dict[Attempt, Span] = {}

        def begin_attempt(attempt: Attempt) -> str:
            within = trace.set_span_in_context(request)
            start = _as_nanoseconds(attempt.began)
            attempts[attempt] = self._tracer.start_span(
                "attempt", within, SpanKind.CLIENT, start_time=start
            )
            carrier: dict[str, str] = {}
            propagate.inject(carrier, trace.set_span_in_context(attempts[attempt]))
            return "".join(f"{name}: {carrier[name]}\r\n" for name in _PASSED_ON if name in carrier)

        self._open[record] = (request, attempts)
        record.trace = begin_attempt

    def end(self, record: Record, fields: Json) -> None:
        (request, attempts) = self._open.pop(record)
        begin_attempt = record.trace
        record.trace = None
        if not (request.is_recording() and begin_attempt):
            return
        within = trace.set_span_in_context(request)
        operation = _OPERATIONS.get(record.path)
        for wait in record.waits:
            start = _as_nanoseconds(wait.began)
            _end(self._tracer.start_span("wait", within, start_time=start), wait.ended, None)
        for attempt in record.attempts:
            if attempt not in attempts:  # It failed before anything was sent.
                begin_attempt(attempt)
            _end_attempt(attempts[attempt], attempt, operation)
        _end_request(request, record, fields, operation)


def _end_attempt(span: Span, attempt: Attempt, operation: str | None) -> None:
    target = attempt.target
    usage = attempt.usage
    address = urlsplit(target.backend.peer.url)
    span.update_name(f"{operation or 'POST'} {target.upstream_name}")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": target.engine.name,
        "gen_ai.request.model": target.upstream_name,
        "gen_ai.request.max_tokens": attempt.limit and min(attempt.limit, 2**63 - 1),
        "gen_ai.usage.input_tokens": attempt.prompt or attempt.guessed_prompt,
        "gen_ai.usage.cache_read.input_tokens": attempt.cached,
        "gen_ai.usage.output_tokens": usage.completion if usage else attempt.output,
        "gen_ai.response.time_to_first_chunk": max(attempt.first_token - attempt.began, 0),
        "server.address": address.hostname,
        "server.port": None if target.backend.settings.command else address.port,
        "turnout.backend": target.backend.name,
        "turnout.step": attempt.step.action.name.lower(),
        "turnout.repairs": tuple(map(str, attempt.repairs)),
    }
    _set(span, attributes)
    _end(span, attempt.ended, attempt.setback.value if attempt.setback else None)


def _end_request(span: Span, record: Record, fields: Json, operation: str | None) -> None:
    model = None if record.model == UNKNOWN_MODEL else record.model
    span.update_name(" ".join(filter(None, (operation or "POST", model))))
    reason = record.ending.finish_reason
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "turnout",
        "gen_ai.request.model": model,
        "gen_ai.response.model": record.attempts and fields["model"],
        "gen_ai.response.finish_reasons": reason and (reason,),
        # Tools add up `gen_ai.usage` over a trace, and the attempts have it already.
        "turnout.usage.input_tokens": record.used.prompt,
        "turnout.usage.cache_read.input_tokens": record.used.cached,
        "turnout.usage.output_tokens": record.used.completion,
        "http.request.method": "POST",
        "http.response.status_code": fields["status"],
        "url.path": record.path,
        "turnout.request_id": record.id,
        "turnout.client": record.client,
        "turnout.backend": record.attempts and fields["backend"],
        "turnout.outcome": fields["outcome"],
    }
    _set(span, attributes)
    has_failed = record.error is not None and fields["outcome"] != "cancelled"
    _end(span, record.ended, record.error.code if record.error and has_failed else None)
