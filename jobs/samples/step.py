"""The `samples` step."""

from jobs.console import say
from jobs.draft import Draft
from jobs.errors import PipelineError
from jobs.models.choice import choose_model
from jobs.night import Night
from jobs.samples.warmup import write_warmup_rows
from jobs.warehouse.history import as_of, digest_of, paths_of
from schemas.tables import IMPRESSIONS, SHARDS, TASKS, VOCABULARY


def run(night: Night, draft: Draft) -> None:
    settings, manifest, previous = night.settings, draft.manifest, draft.previous
    history = night.history(IMPRESSIONS)
    if digest_of(history) != night.finished("ingest").history:
        raise PipelineError(
            f"The stored impressions have changed since this night took them in. Run `gme ingest --date {night.ds}`."
        )
    history = as_of(history, night.ds, settings.split.window_days)
    manifest.history = digest_of(history)
    choice = choose_model(night)
    if choice.due:
        from jobs.samples.training import write_training_input  # which loads torch

        say(f"  A model is due: {choice.due}.")
        impressions = night.frame(IMPRESSIONS.with_fields(settings.row_fields), paths_of(history))
        write_training_input(night, draft, impressions)
    elif previous and (previous.after, previous.settings_key) == (manifest.after, manifest.settings_key):
        # What the night's first run wrote for training still stands.
        names = {VOCABULARY.name, SHARDS.name, TASKS.name}
        manifest.rows |= {name: rows for name, rows in previous.rows.items() if name in names}
    write_warmup_rows(night, draft, history, choice.serving)
