"""Prints all that a program may rely on, one fact a line. `GME_CONFIG` must set `refresh.every_minutes`."""

import importlib
import inspect
import json
from importlib.metadata import entry_points
from typing import get_args

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gme_pipeline.jobs.cli.status import Status
from gme_pipeline.jobs.state.embedder import Embedder
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import TABLES

DAGS = {"gme_pipeline.dags.gme_nightly": "AD_EMBEDDINGS", "gme_pipeline.dags.gme_refresh": "CURRENT"}
MODULES = ("gme_core", "gme_pipeline.schemas", "gme_pipeline.jobs.api", *DAGS)


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        default = "" if parameter.default is parameter.empty else "=..."
        yield f"{name}({where}: {parameter.name}{default})"


def members(name, kind):
    for member in vars(kind):
        if member == "__init__" or not member.startswith("_"):
            yield f"{name}.{member}"
            method = getattr(kind, member)
            if inspect.isfunction(method) or inspect.ismethod(method):
                yield from parameters(f"{name}.{member}", method)


def names():
    for module in map(importlib.import_module, MODULES):
        for short_name in module.__all__:
            name = f"{module.__name__}.{short_name}"
            value = getattr(module, short_name)
            yield name
            if isinstance(value, dict):
                yield from (f"{name}[{key}]" for key in value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value) and not issubclass(value, BaseModel | Exception):
                yield from members(name, value)
    yield from (line for line in members("embedder", Embedder) if "__init__" not in line)


def flags():
    [script] = entry_points(group="console_scripts", name="gme")
    for name, command in typer.main.get_command(importlib.import_module(script.module).app).commands.items():
        yield f"gme {name}"
        yield from (f"gme {name} {flag}" for parameter in command.params for flag in parameter.opts)


def sections_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def keys(kind, section, prefix=""):
    for name, field in section.model_fields.items():
        inner = sections_in(field.annotation)
        yield f"{kind} {prefix}{name}"  # on a line of its own, since a required key may gain a default
        if kind == "setting" and not field.is_required() and not isinstance(field.default, BaseModel):
            yield f"{kind} {prefix}{name} = {json.dumps(to_jsonable_python(field.default))}"
        for subsection in inner:
            yield from keys(kind, subsection, f"{prefix}{name}.")


def columns():
    for table in TABLES:
        yield from (f"table {table.name}: {column.name} {column.type}" for column in table.columns)


def tasks():
    for name, asset in DAGS.items():
        module = importlib.import_module(name)
        yield from (f"{module.dag.dag_id} task {task.task_id}" for task in module.dag.tasks)
        yield from (f"{module.dag.dag_id} parameter {name}" for name in module.dag.params)
        yield f"asset {getattr(module, asset).name}"


if __name__ == "__main__":
    facts = *names(), *flags(), *keys("setting", Settings), *keys("status", Status), *columns(), *tasks()
    print(*facts, sep="\n")
