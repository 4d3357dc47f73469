"""Functions that the settings name as `module:function`."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gme_pipeline.jobs.errors import PipelineError


def user_function(setting: str, name: str, folder: Path) -> Callable[..., Any]:
    """Import the function `name`, whose module is installed or lies in `folder`, beside the settings file."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise PipelineError(f"{setting} names {name}, which cannot be imported: {error}") from None
