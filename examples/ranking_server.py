"""A server that reloads ranker, vectors and weights together: `python ranking_server.py WAREHOUSE PORT`.

It needs `publish: {export: true}`, and onnxruntime and deltalake but nothing of the pipeline.
POST {"ads": ["a", "b"], "context": {"user_id": "u7", "device": "phone"}}. It adds the user's features itself.
It takes a text or a list as a list of its values: the export's README says how to split one.
"""

import json
import math
import re
import sys
import threading
import time
import unicodedata
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
from deltalake import DeltaTable

MISSING, UNSEEN = 1, 2
WEIGHT_KEY = ("field", "value", "crossed_field", "crossed_value")
INVISIBLE = "[\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"


def normalize(value: Any) -> str:
    """Return a value as the pipeline stores it, so that `2`, `2.0` and `"2"` are one category."""
    text = str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
    text = re.sub(INVISIBLE, "", re.sub("[\u00a0\u2007\u202f]", " ", text))
    return re.sub(r"^(-?[0-9]+)\.0$", r"\1", unicodedata.normalize("NFC", text).strip(" "))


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
        self.buckets = [row for row in values if row["role"] == "context" and row["lower"] is not None]
        self.users: dict[str, dict[str, Any]] = {}
        if self.encoding.get("user_id"):
            users = pq.read_table(export / "users.parquet").to_pylist()
            self.users = {user[self.encoding["user_id"]]: user for user in users}

        rows = weights.to_pyarrow_table().to_pylist()
        if {row["model_version"] for row in rows} != {self.version}:
            raise LookupError("`weights` has moved on to another model, and `current` is about to")
        self.weights = {tuple(row[name] for name in WEIGHT_KEY): row["weight"] for row in rows}

    def values_of(self, field: dict[str, Any], given: Any) -> list[str]:
        """Return a field's values as the vocabulary and the weights name them."""
        if field["type"] == "number" and given is not None:
            reached = [row for row in self.buckets if row["field"] == field["field"] and row["lower"] <= float(given)]
            return [max(reached, key=lambda row: row["code"])["value"]] if reached else []
        values = map(normalize, given if isinstance(given, list) else [given])
        return [*dict.fromkeys(filter(None, values))]

    def rank(self, ad_ids: list[Any], asked: dict[str, Any]) -> list[float]:
        ad_ids = [normalize(ad_id) for ad_id in ad_ids]
        ads = [self.ads.get(ad_id, self.encoding["unknown_ad"]) for ad_id in ad_ids]
        asked = self.users.get(normalize(asked.get(self.encoding.get("user_id"))), {}) | asked
        context = {}
        codes = []
        for field in self.encoding["context"]:
            name = field["field"]
            context[name] = self.values_of(field, asked.get(name))
            own = [self.codes.get((name, value), UNSEEN) for value in context[name][: field["width"]]] or [MISSING]
            codes += own + [0] * (field["width"] - len(own))
        inputs = {
            "ad_vector": np.array([ad["embedding"] for ad in ads], np.float32),
            "attributes": np.array([ad["attributes"] for ad in ads], np.int32),
            "context": np.array([codes] * len(ads), np.int32),
        }
        probability = self.ranker.run(None, inputs)[0]
        added = [self.added_logit(ad_id, ad["attributes"], context) for ad_id, ad in zip(ad_ids, ads, strict=True)]
        odds = probability * np.exp(added)
        return (odds / (odds + 1 - probability)).tolist()

    def added_logit(self, ad_id: str, attribute_codes: list[int], context: dict[str, list[str]]) -> float:
        """Return the sum of the weights that match an impression."""
        crossed = context | {"ad_id": [ad_id]}
        start = 0
        for field in self.encoding["attributes"]:
            codes = attribute_codes[start : start + field["width"]]
            crossed[f"ad.{field['field']}"] = [self.labels[field["field"], code] for code in codes if code > UNSEEN]
            start += field["width"]

        total = self.weights[None, None, None, None]
        for name, own in context.items():
            for value in own:
                total += self.weights.get((name, value, None, None), 0) / math.sqrt(len(own))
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
