"""`gme precompile`: write a JVM class archive, with which a local Spark starts sooner."""

import os
import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path

from gme_pipeline.jobs.cli.demo.run import write_demo
from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.spark import require_java
from gme_pipeline.jobs.runtime.spark_conf import ARCHIVE_VARIABLE, class_archive

NEW_ARCHIVE = "draft.jsa"
# The last day and the size of the synthetic log.
DAY = date(2024, 3, 31)
SIZE = Size(days=5, daily_impressions=8000, first_ads=100, daily_ads=10, users=200)


def write_archive() -> None:
    """Run a small synthetic night, and keep the classes that its JVM loaded as the archive."""
    require_java()
    archive = class_archive()
    if archive.is_dir():
        raise PipelineError(f"{archive} is a folder. Set {ARCHIVE_VARIABLE} to a file.")
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=archive.parent, prefix=".gme-")
    except OSError as error:
        advice = f"Set {ARCHIVE_VARIABLE} to another file."
        raise PipelineError(f"Cannot write {archive}: {error.strerror}. {advice}") from None
    with scratch as scratch_path:
        say("Running a small synthetic night, to see which classes Spark loads. This takes about a minute.")
        folder = Path(scratch_path)
        write_demo(folder, DAY, SIZE)
        options = f"{os.environ.get('SPARK_SUBMIT_OPTS', '')} -XX:ArchiveClassesAtExit={NEW_ARCHIVE}"
        missing_archive = folder / "none"  # so that this JVM does not start from an earlier archive
        env = os.environ | {"SPARK_SUBMIT_OPTS": options, ARCHIVE_VARIABLE: str(missing_archive)}
        command = [sys.executable, "-m", "gme_pipeline.jobs", "run", "--date", str(DAY), "-c", "gme.yml"]
        # The JVM writes the archive as it exits. It holds the captured pipes until then, so this call waits for it.
        process = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace")
        if process.returncode or not (folder / NEW_ARCHIVE).exists():
            output = (process.stderr if process.returncode else process.stdout).strip()[-500:]
            raise PipelineError(f"Java wrote no archive; all else works without one. It said: {output}")
        (folder / NEW_ARCHIVE).replace(archive)
    print(f"Wrote {archive} ({archive.stat().st_size / 1e6:.0f} MB). Run this again after upgrading Java or Spark.")
