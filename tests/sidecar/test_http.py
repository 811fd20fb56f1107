import gzip
import itertools
import json
import random
import zlib

import pytest
from google.protobuf.json_format import MessageToDict
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from spendbrake._sidecar.otlp_json import JSON
from spendbrake._sidecar.otlp_protobuf import PROTOBUF
from spendbrake._sidecar.request import RefusedRequest
from tests.sidecar.rig import request
from tests.support.sidecar import SidecarProcess
from tests.telemetry.receivers import spans_of
from tests.telemetry.rows import TRACE_ID, call, crossing, limit, row

AS_PROTOBUF = {"content-type": "application/x-protobuf"}
AS_JSON = {"content-type": "application/json; charset=utf-8"}
_services = itertools.count()


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("http") / "sidecar", token="s3cret") as sidecar:
        yield sidecar
        assert "Traceback" not in sidecar.log.read_text()


@pytest.fixture
def service():
    return f"service-{next(_services)}"


def post(sidecar, body, headers=AS_PROTOBUF, **more):
    more = {name.replace("_", "-"): value for name, value in more.items()}
    return sidecar.request("POST", "/v1/traces", body, headers | more)


def as_json(body):
    message = ExportTraceServiceRequest.FromString(body)
    content = MessageToDict(message, use_integers_for_enums=True)
    for span, fields in zip(spans_of(message), content["resourceSpans"][0]["scopeSpans"][0]["spans"], strict=True):
        fields.update(
            traceId=span.trace_id.hex().upper(), spanId=span.span_id.hex()
        )  # OTLP's one change to the mapping
    return content


@pytest.mark.parametrize(
    ("encoding", "compress"), [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_protobuf_and_json_are_the_same_spans(sidecar, service, encoding, compress):
    body = request(row(call(25, limits=(limit(),)), 2), crossing("halt", limit(enforced=False)), service=service)
    response = post(sidecar, compress(json.dumps(as_json(body)).encode()), AS_JSON, content_encoding=encoding)
    assert (response.status, response.headers["content-type"], response.json()) == (200, "application/json", {})
    response = post(sidecar, compress(body), content_encoding=encoding)
    assert (response.status, response.headers["content-type"], response.data) == (200, "application/x-protobuf", b"")
    metrics = sidecar.metrics()
    assert metrics.total("spendbrake_cost_usd_total", service=service) == 0.25
    assert metrics.total("spendbrake_last_halt_info", service=service, shadow="true", trace_id=TRACE_ID) == 1


def test_other_instrumentations_spans_are_ignored_even_with_usage_on_them(sidecar, service):
    mixed = ExportTraceServiceRequest.FromString(
        request(call(900), service=service) + request(call(25), service=service)
    )
    mixed.resource_spans[0].scope_spans[0].scope.name = "anthropic"
    before = sidecar.total("spendbrake_sidecar_spans_total", outcome="ignored")
    assert post(sidecar, mixed.SerializeToString()).data == b""
    assert sidecar.total("spendbrake_cost_usd_total", service=service) == 0.25
    assert sidecar.total("spendbrake_sidecar_spans_total", outcome="ignored") == before + 1


@pytest.mark.parametrize(
    "bad", [{"intValue": "-1"}, {"stringValue": "lots"}, {"doubleValue": "NaN"}, {"intValue": "9" * 30}, 7]
)
def test_one_bad_json_span_does_not_lose_its_batch(sidecar, service, bad):
    content = as_json(request(call(25), call(900), call(25), service=service))
    for pair in content["resourceSpans"][0]["scopeSpans"][0]["spans"][1]["attributes"]:
        if pair["key"] == "spendbrake.cost.nanousd":
            pair["value"] = bad
    response = post(sidecar, json.dumps(content), AS_JSON)
    assert (response.status, response.json()["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert sidecar.total("spendbrake_cost_usd_total", service=service) == 0.5


def test_one_span_with_bad_utf8_does_not_lose_its_batch(sidecar, service):
    body = request(call(25), call(900, thread="????"), call(25), service=service).replace(b"????", b"\xff" * 4)
    response = ExportTraceServiceResponse.FromString(post(sidecar, body).data)
    assert response.partial_success.rejected_spans == 1
    assert sidecar.total("spendbrake_cost_usd_total", service=service) == 0.5


@pytest.mark.parametrize(
    ("status", "make_body", "headers"),
    [
        (400, lambda: b"not protobuf", AS_PROTOBUF),
        (400, lambda: request(call())[:-5], AS_PROTOBUF),
        (400, lambda: b"{", AS_JSON),
        (400, lambda: b'{"resourceSpans": 5}', AS_JSON),
        (400, lambda: b'{"x":' + b"[" * 100_000, AS_JSON),
        (400, lambda: b"not gzip", AS_PROTOBUF | {"content-encoding": "gzip"}),
        (400, lambda: gzip.compress(request(call()))[:-9], AS_PROTOBUF | {"content-encoding": "gzip"}),
        (413, lambda: bytes(21 * 2**20), AS_PROTOBUF),
        (413, lambda: (bytes(2**20) for _ in range(21)), AS_PROTOBUF),
        (413, lambda: gzip.compress(bytes(100 * 2**20), 1), AS_PROTOBUF | {"content-encoding": "gzip"}),
        (413, lambda: b"\x0a\x00" * 5_000_000, AS_PROTOBUF),
        (413, lambda: b'{"resourceSpans":[' + b"{}," * 5_000_000 + b"{}]}", AS_JSON),
        (415, lambda: b"", {"content-type": "text/plain"}),
        (415, lambda: b"", AS_PROTOBUF | {"content-encoding": "br"}),
    ],
)
def test_bad_request_is_refused_with_a_status_message(sidecar, status, make_body, headers):
    response = post(sidecar, make_body(), headers)
    is_json = response.headers["content-type"] == "application/json"
    message = response.json()["message"] if is_json else Status.FromString(response.data).message
    assert (response.status, message[-1]) == (status, ".")
    assert sidecar.total("spendbrake_sidecar_requests_total", code=str(status)) > 0


@pytest.mark.parametrize("encoding", [PROTOBUF, JSON], ids=["protobuf", "json"])
def test_damage_anywhere_in_a_request_is_refused_or_counted_and_never_a_crash(rig, encoding):
    chance, refused = random.Random(0), 0
    body = request(row(call(limits=(limit(),)), 1), crossing("halt", limit()))
    body = json.dumps(as_json(body)).encode() if encoding is JSON else body
    for _ in range(600):
        damaged = bytearray(body)
        damaged[chance.randrange(len(body))] = chance.randrange(256)
        try:
            rig.sidecar.receive(bytes(damaged), encoding)
        except RefusedRequest:
            refused += 1
    assert 0 < refused < 600
    assert rig.sidecar.healthy
    assert rig.total("cost_usd_total") > 0


def test_spans_of_a_newer_version_are_left_with_their_sender(sidecar, service):
    newer = ExportTraceServiceRequest.FromString(request(call(), service=service))
    newer.resource_spans[0].scope_spans[0].scope.version = "2"
    response = post(sidecar, newer.SerializeToString())
    assert response.status == 503
    assert "Upgrade the sidecar" in Status.FromString(response.data).message


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", "Basic s3cret", "Bearer sécret"])
def test_token_guards_spans_and_metrics_but_not_health(sidecar, service, authorization):
    assert post(sidecar, request(call(), service=service), authorization=authorization).status == 401
    assert sidecar.request("GET", "/metrics", headers={"authorization": authorization}).status == 401
    assert sidecar.request("GET", "/healthz", headers={"authorization": authorization}).status == 200
    assert sidecar.total("spendbrake_cost_usd_total", service=service) == 0


@pytest.mark.promise(number=9)
def test_acknowledged_spans_survive_sigkill(tmp_path):
    bodies = [request(*(call(25) for _ in range(100))) for _ in range(3)]
    with SidecarProcess(tmp_path / "sidecar") as sidecar:
        assert [post(sidecar, body).status for body in bodies[:2]] == [200, 200]
        sidecar.kill()
        assert sidecar.start().total("spendbrake_cost_usd_total") == 50
        assert [post(sidecar, body).status for body in bodies] == [200, 200, 200]
        assert sidecar.total("spendbrake_cost_usd_total") == 75
