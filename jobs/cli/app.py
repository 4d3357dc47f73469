"""The `gme` command. Each subcommand imports what it needs when it runs, so that help answers at once."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import typer

from gme_pipeline.jobs.cli.flags import looking, measuring, nights, operating, starting
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import CAUSE_VARIABLE, NOTIFIED, PERMANENT_EXIT_CODE, PipelineError, one_line
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.runtime.threads import share_cores

app = typer.Typer(
    help="Nightly ID embeddings for new ads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# The commands, by the heading under which `gme --help` lists them.
COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Start": [starting.demo, starting.init, starting.check, starting.precompile],
    "Run": [nights.run, nights.refresh, nights.predict],
    "Run one step": [nights.step_command(step) for step in STEPS],
    "Operate": [operating.status, operating.rollback, operating.restore, operating.forget, operating.prune],
    "Measure": [measuring.backtest, measuring.features, measuring.benchmark, measuring.study],
    "Look": [looking.show, looking.explain, looking.export],
}
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def main() -> None:
    """Run the command. An error is printed as one line, and the exit code tells whether a retry could succeed."""
    share_cores()
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool holds on to freed memory
    atexit.register(gc.freeze)  # collecting the libraries' objects on the way out would take two seconds
    try:
        app(prog_name="gme")
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        is_permanent = isinstance(error, PipelineError)
        wants_traceback = os.environ.get("GME_TRACEBACK")
        if wants_traceback and not is_permanent:
            say(traceback.format_exc())
        say(f"Error: {one_line(error)}")
        if not wants_traceback and not is_permanent:
            say("For the traceback, set GME_TRACEBACK=1.")
        # Airflow reads the cause from this file. If it ends in `NOTIFIED`, the DAG sends no second alert.
        if cause_file := os.environ.get(CAUSE_VARIABLE):
            note = f" {NOTIFIED}" if NOTIFIED in getattr(error, "__notes__", ()) else ""
            with suppress(OSError):
                Path(cause_file).write_text(one_line(error) + note, encoding="utf-8", errors="replace")
        sys.exit(PERMANENT_EXIT_CODE if is_permanent else 1)
