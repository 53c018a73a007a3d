import signal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request
from starlette.responses import Response

from proxy.simulator.model import Script
from tests.support.lab import config_text
from tests.support.processes import serving

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def attributes_of(span):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes
    }


async def test_a_request_its_waits_and_its_attempts_reach_a_collector(lab):
    exports = []

    async def collect(scope, receive, send):
        exports.append(await Request(scope, receive).body())
        await Response()(scope, receive, send)

    collector = await lab.serve(collect)
    first, second = await lab.server(script=Script(die_at=0)), await lab.server("vllm")
    model = {"backends": ["a", "b"], "strategy": "ordered"}
    config = {"backends": {"a": first, "b": second}, "models": {"sim": model}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "attic"}
    async with serving(lab.folder, env=variables) as (program, url):
        client = await lab.client(url)
        await client.until_metric("backend_up", 2)
        reply = await client.chat("Zanzibar", {"traceparent": f"00-{TRACE}-{CALLER}-01"})
        program.process.send_signal(signal.SIGTERM)
        assert await program.exit_status() == 0

    batches = [b for e in exports for b in ExportTraceServiceRequest.FromString(e).resource_spans]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    assert attributes_of(batches[0].resource)["service.name"] == "attic"
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    (request,) = [span for span in spans if span.parent_span_id.hex() == CALLER]
    inner = [span for span in spans if span.parent_span_id == request.span_id]
    inner.sort(key=lambda span: span.start_time_unix_nano)
    assert [span.name for span in (request, *inner)] == ["chat sim", *["wait", "chat sim"] * 2]
    assert attributes_of(request)["turnout.usage.input_tokens"] == reply.usage["prompt_tokens"]
    counted = (
        attributes_of(span).get("gen_ai.usage.input_tokens", 0) for span in (request, *inner)
    )
    assert sum(counted) == reply.usage["prompt_tokens"]
    assert attributes_of(request)["turnout.request_id"] == reply.headers["x-request-id"]
    assert ["error.type" in attributes_of(span) for span in inner[1::2]] == [True, False]
    for server, span in zip((first, second), inner[1::2], strict=True):
        assert server.requests[0].headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert not any(text in b"".join(exports) for text in (b"Zanzibar", b"Paris"))


async def test_an_exporter_that_is_not_installed_is_a_warning(lab):
    server = await lab.server()
    variables = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    async with serving(lab.folder, "--backend", server.url, env=variables) as (program, url):
        assert (await (await lab.client(url)).chat()).status == 200
        assert "pip install opentelemetry-exporter-otlp-proto-grpc" in program.output
