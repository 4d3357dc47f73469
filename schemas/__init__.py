"""The settings model and the declaration of every table."""

from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.settings_file import SettingsError, load_settings

__all__ = ["Settings", "SettingsError", "load_settings"]
