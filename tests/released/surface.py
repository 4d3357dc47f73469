"""Prints all that a program may rely on, one fact a line, through the names of the first release."""

import importlib
import inspect
import json
import sys
from importlib.metadata import entry_points
from typing import get_args

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else place
        yield f"{name}({where}: {each.name}{'' if each.default is each.empty else '=...'})"


def names():
    for module in ("gme_core", "schemas", "jobs.api", "dags.gme_nightly"):
        for name in importlib.import_module(module).__all__:
            yield f"{module}.{name}"
            value = getattr(sys.modules[module], name)
            if isinstance(value, dict):
                yield from (f"{module}.{name}[{key}]" for key in value)
            elif inspect.isfunction(value):
                yield from parameters(f"{module}.{name}", value)
            elif inspect.isclass(value) and not issubclass(value, BaseModel | Exception):
                for member, method in vars(value).items():
                    if member == "__init__" or not member.startswith("_"):
                        yield f"{module}.{name}.{member}"
                        if inspect.isfunction(method := getattr(value, member)) or inspect.ismethod(method):
                            yield from parameters(f"{module}.{name}.{member}", method)


def flags():
    [script] = entry_points(group="console_scripts", name="gme")
    for name, command in typer.main.get_command(importlib.import_module(script.module).app).commands.items():
        yield from (f"gme {name} {flag}" for parameter in command.params for flag in parameter.opts)


def settings(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        inner = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)]
        default = "" if inner or field.is_required() else f" = {json.dumps(to_jsonable_python(field.default))}"
        yield from {f"setting {prefix}{name}", f"setting {prefix}{name}{default}"}  # a required one may gain a default
        for kind in inner:
            yield from settings(kind, f"{prefix}{name}.")


def columns():
    for table in importlib.import_module("schemas.tables").TABLES:
        yield from (f"table {table.name}: {column.name} {column.type}" for column in table.columns)


def tasks():
    module = importlib.import_module("dags.gme_nightly")
    yield from (f"{module.dag.dag_id} task {task.task_id}" for task in module.dag.tasks)
    yield from (f"{module.dag.dag_id} parameter {name}" for name in module.dag.params)
    yield f"asset {module.AD_EMBEDDINGS.name}"


if __name__ == "__main__":
    print(*names(), *flags(), *settings(importlib.import_module("schemas").Settings), *columns(), *tasks(), sep="\n")
