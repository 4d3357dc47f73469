"""A server that reloads ranker, vectors and weights together: `python ranking_server.py WAREHOUSE PORT`.

It needs `publish: {export: true}`, and onnxruntime and deltalake but nothing of the pipeline.
POST {"ads": ["a", "b"], "context": {"device": "phone"}}. It encodes only categories: see the export's README.
"""

import json
import math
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
WEIGHT_KEY = ("field", "value", "crossed_field", "crossed_value")


class Release:
    """One commit of `current`, with the ranker that its vectors name and that ranker's weights. It never changes."""

    def __init__(self, warehouse: Path, current: DeltaTable, weights: DeltaTable) -> None:
        self.commits = current.version(), weights.version()
        rows = current.to_pyarrow_table(columns=["ad_id", "embedding", "attributes", "model_version"]).to_pylist()
        self.ads = {row["ad_id"]: row for row in rows}
        export = warehouse / "exports" / rows[0]["model_version"]
        self.ranker = onnxruntime.InferenceSession(export / "ranker.onnx")
        self.version = self.ranker.get_modelmeta().custom_metadata_map["model_version"]
        self.encoding = json.loads((export / "encoding.json").read_text())
        values = pq.read_table(export / "vocabulary.parquet").to_pylist()
        self.codes = {(row["field"], row["value"]): row["code"] for row in values if row["role"] == "context"}
        self.labels = {(row["field"], row["code"]): row["value"] for row in values if row["role"] == "attribute"}

        rows = weights.to_pyarrow_table().to_pylist()
        if {row["model_version"] for row in rows} != {self.version}:
            raise LookupError("`weights` has moved on to another model, and `current` is about to")
        self.weights = {tuple(row[name] for name in WEIGHT_KEY): row["weight"] for row in rows}

    def rank(self, ad_ids: list[str], context: dict[str, str]) -> list[float]:
        ads = [self.ads.get(ad_id, self.encoding["unknown_ad"]) for ad_id in ad_ids]
        codes = []
        for field in self.encoding["context"]:
            name = field["field"]
            codes += [self.codes.get((name, context[name]), UNSEEN) if name in context else MISSING]
            codes += [0] * (field["width"] - 1)
        inputs = {
            "ad_vector": np.array([ad["embedding"] for ad in ads], np.float32),
            "attributes": np.array([ad["attributes"] for ad in ads], np.int32),
            "context": np.array([codes] * len(ads), np.int32),
        }
        probability = self.ranker.run(None, inputs)[0]
        added = [self.added_logit(ad_id, ad["attributes"], context) for ad_id, ad in zip(ad_ids, ads, strict=True)]
        odds = probability * np.exp(added)
        return (odds / (odds + 1 - probability)).tolist()

    def added_logit(self, ad_id: str, attribute_codes: list[int], context: dict[str, str]) -> float:
        """Return the sum of the weights that match an impression."""
        crossed = {name: [value] for name, value in context.items()} | {"ad_id": [ad_id]}
        start = 0
        for field in self.encoding["attributes"]:
            codes = attribute_codes[start : start + field["width"]]
            crossed[f"ad.{field['field']}"] = [self.labels[field["field"], code] for code in codes if code > UNSEEN]
            start += field["width"]

        total = self.weights[None, None, None, None]
        for name, value in context.items():
            total += self.weights.get((name, value, None, None), 0)
            for other, values in crossed.items():
                total += sum(self.weights.get((name, value, other, x), 0) / math.sqrt(len(values)) for x in values)
        return total


class Handler(BaseHTTPRequestHandler):
    release: Release

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        release = Handler.release  # read once, so that a swap cannot fall within a request
        answer = {"model_version": release.version, "probabilities": release.rank(asked["ads"], asked["context"])}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def follow(warehouse: Path, current: DeltaTable, weights: DeltaTable) -> None:
    while True:
        time.sleep(1)
        try:
            current.update_incremental()
            weights.update_incremental()
            if (current.version(), weights.version()) != Handler.release.commits:
                Handler.release = Release(warehouse, current, weights)
        except Exception as error:  # the last release serves on
            print(f"Not reloaded: {error!r}", file=sys.stderr)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tables = [DeltaTable(folder / "feature_store" / name) for name in ("current", "weights")]
    Handler.release = Release(folder, *tables)
    threading.Thread(target=follow, args=(folder, *tables), daemon=True).start()
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
