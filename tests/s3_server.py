"""SeaweedFS on loopback with made-up keys, and a proxy before it that counts requests and plants faults."""

import json
import threading
import uuid
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from processes import free_port, wait_for_port, wait_until
from pyarrow.fs import FileSelector, S3FileSystem

KEY, SECRET = "made-up-key-id", "made-up-secret-of-no-account"


def environment(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3:
    def __init__(self, servers):
        folder, self.port = servers.folder / "s3", free_port()
        folder.mkdir()
        login = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [login]}))
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        flags = ports | {"s3.port": self.port, "s3.port.iceberg": 0, "s3.config": folder / "keys.json", "dir": folder}
        flags |= {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
        }
        flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 500, "volume.preStopSeconds": 0}
        servers.start("s3", "weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items()))
        wait_for_port(self.port)
        place = {"endpoint_override": f"http://127.0.0.1:{self.port}", "region": "us-east-1"}
        self.fs = S3FileSystem(access_key=KEY, secret_key=SECRET, allow_bucket_creation=True, **place)

        def takes_writes():
            with suppress(OSError):
                self.fs.create_dir("gme")
                return self.write("s3://gme/ready", b"ready")

        wait_until(takes_writes, "the S3 server", 90)

    def folder(self, like=None):
        """A new one, perhaps with the files of a local one."""
        folder = f"gme/{uuid.uuid4().hex[:8]}/a folder $(x)"
        for file in filter(Path.is_file, Path(like).rglob("*") if like else ()):
            self.write(f"s3://{folder}/{file.relative_to(like)}", file.read_bytes())
        return f"s3://{folder}"

    def write(self, address, content):
        with self.fs.open_output_stream(address.removeprefix("s3://"), compression=None) as stream:
            return stream.write(content)

    def files(self, folder):
        """Their contents by name, read with no code of the pipeline's."""
        top = folder.removeprefix("s3://")
        found = self.fs.get_file_info(FileSelector(top, allow_not_found=True, recursive=True))
        return {x.path.removeprefix(f"{top}/"): self.fs.open_input_file(x.path).read() for x in found if x.is_file}

    def download(self, folder, project):
        for name, content in self.files(folder).items():
            project.write(f"warehouse/{name}", content)
        return project


@contextmanager
def proxy_to(port):
    """Its `fault(method, path)` may wait, or give "before" or "after": when to answer 503 in the server's place."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def forward(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            while self.headers["Transfer-Encoding"] and not body.endswith(b"\r\n0\r\n\r\n"):
                body += self.rfile.readline()
            proxy.requests.append((self.command, self.path))
            if (fault := proxy.fault(self.command, self.path)) != "before":
                server = HTTPConnection("127.0.0.1", port)
                server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                answer = server.getresponse()
                status, headers, content = answer.status, dict(answer.getheaders()), answer.read()
                server.close()
            if fault:
                status, headers, content = 503, {}, b""
            self.send_response_only(status)
            if headers.pop("Transfer-Encoding", None) or fault:
                headers["Content-Length"] = len(content)
            for header in headers.items():
                self.send_header(*header)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.requests, proxy.fault, proxy.block_on_close = [], lambda *_: None, False
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
