"""The settings model and the declaration of every table."""

from schemas.settings import Settings
from schemas.settings_file import SettingsError, load_settings

__all__ = ["Settings", "SettingsError", "load_settings"]
