"""A server that reloads ranker and vectors together: `python ranking_server.py WAREHOUSE PORT`.

It needs `publish: {export: true}`, and onnxruntime and deltalake but nothing of the pipeline.
POST {"ads": ["a", "b"], "context": {"device": "phone"}}. It encodes only categories: see the export's README.
"""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
from deltalake import DeltaTable

MISSING, UNSEEN = 1, 2


class Release:
    """One commit of `current`, with the ranker that its vectors name. It never changes."""

    def __init__(self, warehouse: Path, table: DeltaTable) -> None:
        rows = table.to_pyarrow_table(columns=["ad_id", "embedding", "attributes", "model_version"]).to_pylist()
        self.commit, self.ads = table.version(), {row["ad_id"]: row for row in rows}
        export = warehouse / "exports" / rows[0]["model_version"]
        self.ranker = onnxruntime.InferenceSession(export / "ranker.onnx")
        self.version = self.ranker.get_modelmeta().custom_metadata_map["model_version"]
        self.encoding = json.loads((export / "encoding.json").read_text())
        values = pq.read_table(export / "vocabulary.parquet", filters=[("role", "=", "context")]).to_pylist()
        self.codes = {(each["field"], each["value"]): each["code"] for each in values}

    def rank(self, ad_ids: list[str], context: dict[str, str]) -> list[float]:
        ads, codes = [self.ads.get(ad, self.encoding["unknown_ad"]) for ad in ad_ids], []
        for field in self.encoding["context"]:
            name = field["field"]
            codes += [self.codes.get((name, context[name]), UNSEEN) if name in context else MISSING]
            codes += [0] * (field["width"] - 1)
        inputs = {
            "ad_vector": np.array([ad["embedding"] for ad in ads], np.float32),
            "attributes": np.array([ad["attributes"] for ad in ads], np.int32),
            "context": np.array([codes] * len(ads), np.int32),
        }
        return self.ranker.run(None, inputs)[0].tolist()


class Handler(BaseHTTPRequestHandler):
    release: Release

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        release = Handler.release  # read once, so that a swap cannot fall within a request
        answer = {"model_version": release.version, "probabilities": release.rank(asked["ads"], asked["context"])}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def follow(warehouse: Path, table: DeltaTable) -> None:
    while True:
        time.sleep(1)
        try:
            table.update_incremental()
            if table.version() != Handler.release.commit:
                Handler.release = Release(warehouse, table)
        except Exception as error:  # the last release serves on
            print(f"Not reloaded: {error!r}", file=sys.stderr)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    Handler.release = Release(folder, current := DeltaTable(folder / "feature_store/current"))
    threading.Thread(target=follow, args=(folder, current), daemon=True).start()
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
