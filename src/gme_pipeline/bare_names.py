"""Serves `jobs`, `schemas` and `dags` to programs written before `gme_pipeline`. `gme_pipeline.pth` imports it."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

PREFIX = "gme_pipeline."


class BareNames:
    """A finder and loader that gives way to any code of the user's by such a name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top not in ("dags", "jobs", "schemas"):
            return None
        if not getattr(sys.modules.get(top), "__name__", "").startswith(PREFIX):
            specs = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
            found = next(filter(None, specs), None)
            # A folder without Python in it, of JSON schemas say, would pass for a package too.
            folders = (found and found.submodule_search_locations) or ()
            if (found and found.origin) or any(any(Path(each).rglob("*.py")) for each in folders):
                return None
            if name not in (top, "dags.gme_nightly", "jobs.api"):
                return None
        return importlib.util.find_spec(PREFIX + name) and ModuleSpec(name, cast(Any, self), is_package=name == top)

    def create_module(self, spec: ModuleSpec) -> None:
        """The default will do."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PREFIX + module.__name__)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module({PREFIX + name!r}, run_name='__main__')", name, "exec")


sys.meta_path.insert(0, BareNames())
