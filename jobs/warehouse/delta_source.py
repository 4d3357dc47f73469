"""A user's Delta table, as the files of its latest version."""

from gme_pipeline.jobs.errors import PipelineError


def live_files(table: str) -> set[str]:
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    from gme_pipeline.jobs.warehouse.objects import delta_options

    try:
        opened = DeltaTable(table, storage_options=delta_options(table))
        features, properties = opened.protocol().reader_features or [], opened.metadata().configuration
        if properties.get("delta.columnMapping.mode", "none") != "none":
            raise PipelineError(f"The Delta table {table} maps its columns, which is not read. Export it as parquet.")
        if "deletionVectors" in features and any(batch.num_rows for batch in opened.deletion_vectors()):
            raise PipelineError(f"The Delta table {table} has deletion vectors. Purge them with REORG TABLE first.")
        return {*opened.file_uris()}
    except DeltaError as error:
        raise PipelineError(f"The Delta table {table} cannot be read: {error}") from None
