"""The loader of the settings file, `gme.yml`."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from gme_pipeline.schemas.secrets import mask_secrets
from gme_pipeline.schemas.settings import Settings

# An environment variable that is used under one of these keys counts as a secret, and is masked in all output.
SECRET_SECTIONS = ("spark.conf.", "notify.", "feast.")


class SettingsError(ValueError):
    """The settings file is missing, unreadable or invalid."""


def settings_path(path: str | Path | None = None) -> Path:
    return Path(path or os.environ.get("GME_CONFIG") or "gme.yml").expanduser().absolute()


def load_settings(path: str | Path | None = None) -> Settings:
    """Load the settings from `path`, or else from `$GME_CONFIG`, or else from `./gme.yml`."""
    file = settings_path(path)
    if not file.is_file():
        raise SettingsError(f"No settings file at {file}. Pass --config, set GME_CONFIG or run `gme init`.")
    try:
        secrets: list[str] = []
        parsed = YAML(typ="safe", pure=True).load(file)
        given = _with_environment(parsed, file, key_path="", secrets=secrets)
        return Settings.model_validate(given or {}, context={"folder": file.parent, "secrets": secrets})
    except YAMLError as error:
        # The error for a repeated key quotes its value, which may be a secret.
        problem = re.sub(r' with value ".*', "", str(error))
        raise SettingsError(f"{file} is not valid YAML: {mask_secrets(problem)}") from None
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, detail['loc'])) or 'top level'}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()
        ]
        raise SettingsError(f"{file}: " + "; ".join(problems)) from None


def _with_environment(node: Any, file: Path, key_path: str, secrets: list[str]) -> Any:
    """Replace each `${NAME}` with that environment variable, and add those in secret sections to `secrets`.

    `node` is any part of the parsed file, and `key_path` says where it is, as in `spark.conf.`.
    This runs after parsing, so that a variable's text can never become YAML.
    """

    def value_of(match: re.Match[str]) -> str:
        name = match[1]
        if name not in os.environ:
            raise SettingsError(f"{file} uses ${{{name}}}, which is not set in the environment.")
        if key_path.startswith(SECRET_SECTIONS):
            secrets.append(os.environ[name])
        return os.environ[name]

    if isinstance(node, dict):
        return {key: _with_environment(value, file, f"{key_path}{key}.", secrets) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_environment(value, file, key_path, secrets) for value in node]
    return re.sub(r"\$\{(\w+)\}", value_of, node) if isinstance(node, str) else node
