"""Delta and Iceberg tables as of their snapshots, and Avro files."""

import io
import json
import shutil
import string
import struct
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.memory import InMemoryCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.typedef import Record
from pyiceberg.types import StringType
from rows_read import read

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.avro import read_avro
from gme_pipeline.jobs.sources.listing import list_files, table_file
from gme_pipeline.schemas.sources import Source

TIME = datetime(2024, 3, 4, 10, tzinfo=UTC)
REGION = {"region": "category"}


def events(*ads, **columns):
    return pa.table({"ad": list(ads), "ts": [TIME] * len(ads), "click": [1] * len(ads), **columns})


def listed(path):
    return list_files(Source(path=str(path)))


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    (folder / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def as_spark_adds(folder, path, rows, region, uri=None):
    """Spark leaves spaces and accents in a folder's name, and writes times as INT96."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, path, use_deprecated_int96_timestamps=True)
    added = {"path": uri or quote(str(path.relative_to(folder)), "/="), "partitionValues": {"region": region}}
    added |= {"size": path.stat().st_size, "modificationTime": 0, "dataChange": True}
    added["stats"] = json.dumps({"numRecords": len(rows)})
    commit(folder, {"add": added})
    return added


def delete_first_row(folder, added):
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 0)
    digits = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(">9I", bitmap + b"\0\0")
    z85 = "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": z85, "sizeInBytes": len(bitmap), "cardinality": 1}
    commit(folder, {"remove": {"path": added["path"], "dataChange": True}}, {"add": added | {"deletionVector": vector}})


def delta_table(folder):
    """Return the action that added the ads `gone` and `kept`."""
    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake(folder, events("first", region=["a b"]), partition_by="region", configuration=configuration)
    return as_spark_adds(folder, folder / "region=Nueva España/a.parquet", events("gone", "kept"), "Nueva España")


def test_a_delta_table_is_read_without_its_deleted_and_superseded_rows(project):
    project.change(timezone="Asia/Tokyo", impressions={"path": "logs", "features": REGION})
    folder = project.folder / "logs"
    added = delta_table(folder)
    DeltaTable(folder).update({"click": "0"}, predicate="ad = 'first'")
    outside = project.folder / "else where/b.parquet"
    as_spark_adds(folder, outside, events("cloned"), "c", outside.as_uri())
    before = listed(folder)
    delete_first_row(folder, added)

    changed = [
        (old.deletes, bool(new.deletes))
        for old, new in zip(before, listed(folder), strict=True)
        if old.stat != new.stat
    ]
    assert changed == [("", True)] and all(file.is_in_table for file in before)
    rows = sorted((row["_id"], row["label"], row["region"], row["event_time"]) for row in read(project))
    assert rows == [("cloned", 1, "c", TIME), ("first", 0, "a b", TIME), ("kept", 1, "Nueva España", TIME)]

    with pytest.raises(PipelineError, match="has files elsewhere"):
        listed(folder / "region=Nueva España")
    outside.unlink()
    with pytest.raises(PipelineError, match=r"b\.parquet, which is missing"):
        listed(folder)


def test_a_part_of_a_table_is_listed_by_its_pattern(tmp_path):
    write_deltalake(tmp_path, events("a", "b", _day=["2024-03-04", "2024-03-05"]), partition_by="_day")
    assert [file.ds for file in listed(tmp_path / "_day={ds}")] == ["2024-03-04", "2024-03-05"]
    DeltaTable(tmp_path).delete("ad = 'a'")
    assert [file.ds for file in listed(tmp_path / "_day={ds}")] == ["2024-03-05"]
    assert len(listed(tmp_path / "*/*.parquet")) == 1


def test_other_folders_of_metadata(tmp_path):
    for name in ("a.csv", "metadata/b.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("ad\n")
    assert [file.is_in_table for file in listed(tmp_path)] == [False, False]
    (tmp_path / ".hoodie").mkdir()
    (tmp_path / ".hoodie/hoodie.properties").touch()
    with pytest.raises(PipelineError, match="Hudi"):
        listed(tmp_path)


@pytest.fixture
def iceberg(tmp_path):
    catalog = InMemoryCatalog("test", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("ads")
    rows = events("gone", "kept", old=["x", "y"], trace=pa.array([uuid.UUID(int=1).bytes] * 2, pa.uuid()))
    table = catalog.create_table("ads.log", rows.schema)
    table.append(rows.slice(0, 1))
    table.overwrite(rows)
    table.folder = tmp_path / "ads/log"
    yield table
    catalog.close()


def add_delete_file(table, monkeypatch, content=DataFileContent.POSITION_DELETES):
    """Delete the first row as Spark would. PyIceberg reads such files, but writes only manifests of data."""
    [task] = table.scan().plan_files()
    path = table.folder / "data/deletes.parquet"
    pq.write_table(pa.table({"file_path": [task.file.file_path], "pos": [0]}), path)
    sizes = {"record_count": 1, "file_size_in_bytes": path.stat().st_size}
    file = DataFile.from_args(
        content=content, file_path=f"file://{path}", file_format=FileFormat.PARQUET, partition=Record(), **sizes
    )
    monkeypatch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_an_iceberg_table_is_read_as_of_its_snapshot_wherever_it_has_moved(project, iceberg, monkeypatch):
    [before] = listed(iceberg.folder)
    add_delete_file(iceberg, monkeypatch)
    [after] = listed(iceberg.folder / "data")
    assert before.is_in_table and after.deletes and after.path == before.path and after.stat != before.stat
    shutil.move(iceberg.folder, project.folder / "logs")
    rows = read(project.change(impressions={"path": "logs"}))
    assert [(row["_id"], row["event_time"]) for row in rows] == [("kept", TIME)]


def test_an_iceberg_column_is_known_by_its_id(project, iceberg):
    with iceberg.update_schema() as update:
        update.rename_column("old", "region")
    with iceberg.update_schema() as update:
        update.add_column("old", StringType())
    rows = read(project.change(impressions={"path": str(iceberg.folder), "features": REGION | {"old": "category"}}))
    assert [(row["region"], row["old"]) for row in rows] == [("x", None), ("y", None)]


def test_an_iceberg_table_that_cannot_be_read_for_certain_is_refused(iceberg, monkeypatch):
    add_delete_file(iceberg, monkeypatch, DataFileContent.EQUALITY_DELETES)
    with pytest.raises(PipelineError, match=r"equality deletes.*Compact the table"):
        listed(iceberg.folder)
    newest = max((iceberg.folder / "metadata").glob("*.metadata.json"))
    shutil.copy(newest, newest.with_name(f"{newest.name[:5]}-orphan.metadata.json"))
    with pytest.raises(PipelineError, match="Only its catalog knows"):
        listed(iceberg.folder)


@pytest.mark.long
def test_tables_in_a_bucket(s3, tmp_path, iceberg, monkeypatch):
    delete_first_row(tmp_path / "delta", delta_table(tmp_path / "delta"))
    add_delete_file(iceberg, monkeypatch)
    s3.fs.create_dir(bucket := f"tables-{uuid.uuid4().hex}")

    def upload():
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            with s3.fs.open_output_stream(f"{bucket}/{path.relative_to(tmp_path)}") as out:
                out.write(path.read_bytes())

    def ads(folder):
        files = listed(f"s3://{bucket}/{folder}")
        return sorted(ad for file in files for ad in table_file(file.path).read().read_all()["ad"].to_pylist())

    upload()
    assert (ads("delta"), ads("ads/log"), ads("ads/log/data")) == (["first", "kept"], ["kept"], ["kept"])
    as_spark_adds(
        tmp_path / "delta", tmp_path / "local.parquet", events("a"), "c", (tmp_path / "local.parquet").as_uri()
    )
    upload()
    with pytest.raises(PipelineError, match="is in a bucket, but has the local file"):
        ads("delta")


def avro_of(fields, rows, codec="null"):
    schema = {
        "type": "record",
        "name": "Row",
        "fields": [{"name": name, "type": kind} for name, kind in fields.items()],
    }
    fastavro.writer(stream := io.BytesIO(), schema, rows, codec)
    return stream.getvalue()


def test_avro_files_as_kafkas_sinks_write_them(project):
    device = {"type": "record", "name": "Device", "namespace": "ads", "fields": [{"name": "os", "type": "string"}]}
    fields = {
        "ad": ["null", "long", "string"],
        "ts": {"type": "long", "logicalType": "timestamp-millis"},
        "click": "boolean",
        "first_device": device,
        "device": ["null", "ads.Device"],
        "tags": {"type": "array", "items": {"type": "enum", "name": "Tag", "symbols": ["a", "b"]}},
        "bids": {"type": "map", "values": {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}},
        "parent": ["null", "Row"],
    }
    row = {"ad": 7, "ts": TIME, "click": True, "first_device": {"os": "x"}, "device": {"os": "ios"}, "tags": ["a", "b"]}
    row |= {"bids": {"top": Decimal("1.50")}, "parent": None}
    codecs = "null", "deflate", "snappy", "zstandard"
    for codec in codecs:
        project.write(f"logs/region={codec}/topic+0+000.avro", avro_of(fields, [row | {"parent": row}], codec))
    project.write("logs/region=none/empty.avro", avro_of(fields, []))
    features = {"os": {"type": "category", "column": "device.os"}, "bid": {"type": "number", "column": "bids.top"}}
    rows = read(project.change(impressions={"path": "logs", "features": features | REGION | {"tags": "list"}}))
    names = "region", "_id", "event_time", "label", "os", "bid", "tags"
    expected = [[codec, "7", TIME, 1, "ios", 1.5, ["a", "b"]] for codec in sorted(codecs)]
    assert sorted([row[name] for name in names] for row in rows) == expected


def test_avro_that_is_cut_or_has_no_records_is_refused(tmp_path):
    (path := tmp_path / "a.avro").write_bytes(avro_of({"ad": "string"}, [{"ad": "some ad"}] * 9)[:-30])
    with pytest.raises(PipelineError, match="cannot be read as Avro"):
        read_avro(str(path)).read_all()
    with path.open("wb") as file:
        fastavro.writer(file, "string", ["some ad"])
    with pytest.raises(PipelineError, match="its rows are not records"):
        read_avro(str(path))
