"""The requests of a night without training in a bucket, after a short and a long history. It needs SeaweedFS."""

import json
import os
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

from pipeline_runs import LAST_DAY, made_log, run_gme

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from processes import Servers
from s3_server import S3, environment, proxy_to

DAILY_ROWS = 300


def requests(s3: S3, folder: Path, days: int) -> Counter[str]:
    made_log(folder, DAILY_ROWS * days, days, files=days)
    settings = json.loads((folder / "gme.yml").read_text()) | {"split": {"threshold": DAILY_ROWS * days // 200}}
    settings["impressions"]["path"] = "logs/{ds}.csv"
    (folder / "gme.yml").write_text(json.dumps(settings))
    run_gme(folder, "run", "--date", str(LAST_DAY - timedelta(days=1)))
    root = s3.folder(like=folder)
    settings["warehouse"], settings["impressions"]["path"] = f"{root}/warehouse", f"{root}/logs/{{ds}}.csv"
    (folder / "gme.yml").write_text(json.dumps(settings))
    with proxy_to(s3.port) as proxy:
        os.environ.update(environment(proxy.server_port))
        run_gme(folder, "ingest", "--date", str(LAST_DAY - timedelta(days=1)))  # takes the moved files' digests
        proxy.requests.clear()
        run_gme(folder, "run", "--date", str(LAST_DAY))
    return Counter("LIST" if "list-type" in path else method for method, path in proxy.requests)


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as name, Servers(Path(name)) as servers:
        server = S3(servers)
        for days in (40, 400):
            counts = requests(server, Path(name, str(days)), days)
            print(f"== {days} days: {counts.total():,} requests, {dict(sorted(counts.items()))}", flush=True)
