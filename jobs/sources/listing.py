"""The listing of a source's data files. Of a Delta or Iceberg table, only the current snapshot's files count."""

from collections.abc import Iterator
from dataclasses import replace

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.matching import (
    DELTA,
    ICEBERG,
    Matches,
    SourceFile,
    files_of_newest_day,
    files_up_to,
    in_order,
    matching_files,
)
from gme_pipeline.jobs.sources.trees import tree_of
from gme_pipeline.jobs.warehouse.table_files import TableFile
from gme_pipeline.schemas.sources import Source

# The tables' files that the latest listing found, by path, so that each is read as of the snapshot that listed it.
_table_files: dict[str, TableFile] = {}


def list_files(source: Source, since: str = "") -> list[SourceFile]:
    """Return the source's data files. If its path has `{ds}`, leave out the days before `since`."""
    matches = matching_files(source, since)
    if not matches.metadata_folders:
        return matches.files
    snapshots = {folder.rpartition("/")[0]: _read_table_snapshot(folder) for folder in sorted(matches.metadata_folders)}
    # A writer may have committed since the first listing. It writes its files before it commits, so a second listing
    # has all the files of the snapshots that were just read.
    matches = matching_files(source, since)
    roots = tuple(f"{root}/" for root in snapshots)
    files = {file.path: file for file in matches.files if not file.path.startswith(roots)}
    for root, snapshot in snapshots.items():
        files |= {file.path: file for file in _live_files(root, snapshot, matches)}
    return in_order(files)


def table_file(path: str) -> TableFile | None:
    """Return the table's entry for a file that `list_files` has listed, or None if the file is in no table."""
    return _table_files.get(path)


def _read_table_snapshot(metadata_folder: str) -> list[TableFile]:
    """Return the files in the current snapshot of the table that has this metadata folder.

    The libraries are imported here, since they are slow to load and most sources need neither.
    """
    root, _, name = metadata_folder.rpartition("/")
    if name == DELTA:
        from gme_pipeline.jobs.warehouse.delta_source import delta_files

        return delta_files(root)
    if name == ICEBERG:
        from gme_pipeline.jobs.warehouse.iceberg_source import iceberg_files

        return iceberg_files(root)
    raise PipelineError(f"{root} is a Hudi table, which is not read. Export it as parquet.")


def _live_files(root: str, snapshot: list[TableFile], matches: Matches) -> Iterator[SourceFile]:
    """Yield the files of the snapshot that the pattern matches, or all of them if it matches the table itself."""
    matched = {file.path: file for file in matches.files}
    table_folder = next((folder for folder in (root, f"{root}/data") if folder in matches.folders), None)
    for entry in snapshot:
        if entry.path in matched:
            file = matched[entry.path]
        elif table_folder:
            found = tree_of(entry.path).file(entry.path)
            if not found:
                raise PipelineError(f"The table {root} has the file {entry.path}, which is missing.")
            name = entry.path.removeprefix(f"{root}/")
            ds = matches.folders[table_folder]
            file = SourceFile(found.path, found.bytes, found.modified_ns, ds, name, found.change)
        elif entry.path.startswith(f"{root}/"):
            continue
        else:
            raise PipelineError(f"The table {root} has files elsewhere, such as {entry.path}. Name the whole table.")
        _table_files[file.path] = entry
        yield replace(file, is_in_table=True, deletes=entry.deletes)


def snapshot_files(source: Source, name: str, ds: str) -> list[SourceFile]:
    """Return the files of the ads or the users for night `ds`. `name` is the source's section of the settings.

    With `{ds}` in the source's path, take those of the newest day up to `ds`.
    """
    files = files_up_to(list_files(source), ds)
    if not files:
        dated = f" for {ds} or an earlier day" if source.is_dated else ""
        raise PipelineError(f"{name}.path matches no file with content{dated}: {source.path}")
    return files_of_newest_day(files)
