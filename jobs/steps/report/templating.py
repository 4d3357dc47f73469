"""Loads the HTML templates of the night's report and of the backtest, which share a style sheet and filters."""

import math

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

REPORT_PACKAGE = "gme_pipeline.jobs.steps.report"


def load_template(name: str, package: str = REPORT_PACKAGE) -> Template:
    """Return a template from the package's `templates` folder. It may include those of the report."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader(REPORT_PACKAGE)])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"count": "{:,}".format, "figure": _format_figure}
    return environment.get_template(name)


def _format_figure(value: float | None, digits: int = 4, sign: str = "") -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:{sign}.{digits}f}"
