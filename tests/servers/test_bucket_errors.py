"""What a store may answer that the S3 server of the other tests never does. A mock on loopback answers here."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from s3_server import environment

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime import connectors
from gme_pipeline.jobs.warehouse import objects

LISTING = (
    "<ListBucketResult><Contents><Key>{key}</Key><Size>1</Size>"
    "<LastModified>2024-03-01T00:00:00.000Z</LastModified></Contents></ListBucketResult>"
)


@pytest.fixture
def store(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.signatures.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(LISTING.format(key=server.key).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signatures, server.key = [], "logs/a.csv"
        for name, value in environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_key_with_two_slashes_is_named_and_not_retried(store):
    store.key = "logs//a.csv"
    with pytest.raises(PipelineError, match=r"the key logs//a\.csv has '//'"):
        [*objects.list_objects("s3://slashes/logs")]
    assert len(store.signatures) == 1


def test_each_bucket_can_have_its_own_region(store, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    monkeypatch.setenv("GME_S3_REGION_FAR_LOGS", "eu-west-1")
    monkeypatch.setattr(connectors, "fetch_jars", lambda _: [])
    regions = {"far-logs": "eu-west-1", "near": "us-west-2"}
    conf = connectors.connector_conf([f"s3://{bucket}/logs" for bucket in regions])
    for bucket, region in regions.items():
        assert len([*objects.list_objects(f"s3://{bucket}/logs")]) == 1
        assert f"/{region}/s3/" in store.signatures[-1]
        assert conf[f"spark.hadoop.fs.s3a.bucket.{bucket}.endpoint.region"] == region
