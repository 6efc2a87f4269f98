#!/usr/bin/env python
"""Writes the reference pages of docs/ from the code: the commands, the config keys and the Python calls.

The pages are committed, so that they can be read without the site. A test fails when one is out of date.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import griffe
import typer
from detectron2.config import CfgNode, get_cfg

import cst_d2
from cst_d2.commands.app import app
from cst_d2.config import defaults
from cst_d2.config.checks import config_value
from cst_d2.inference.result import Result
from cst_d2.inference.run import Trained
from cst_d2.utils.errors import UserError

DOCS = Path(__file__).parents[1] / "docs"
_PROGRAM: Any = typer.main.get_command(app)
_NOTICE = "<!-- Written by `./run docs` from the code. To change this page, change {source}. -->"
_LONGEST_SIGNATURE = 80  # letters on one line
_PLACEHOLDERS = {"int": "N", "float": "X", "path": "PATH", "str": "NAME"}  # for an option's value, by its type

_COMMANDS_INTRODUCTION = """\
`cst-d2 COMMAND --help` prints the same. With `--json`, standard output holds the JSON alone. A mistake ends a command
with one message and a non-zero status. These options come before the command:"""

_CONFIG_INTRODUCTION = """\
`add_cst_config` adds these keys to Detectron2's, or gives them another default. The defaults are the CST paper's, and
`cst-d2 train` starts from [its own recipe](training.md). A key and its value can follow a command:

```sh
cst-d2 train --labeled labels.json --out run1 SOLVER.MAX_ITER 500 SEMISUPNET.DCR.ENABLED False
```"""

_STOCK_KEYS = """\
## Detectron2's other keys

They work as in Detectron2, with these exceptions.

| Key | Here |
|---|---|
| `INPUT.RANDOM_FLIP` | It may also be `both`. `cst-d2 train` leaves out the flips that change a class. |
| `MODEL.WEIGHTS` | It may also be `timm://NAME`, or `timm://NAME@REVISION` for one revision of those weights. |
| `MODEL.ROI_HEADS.NUM_CLASSES` | It comes from the data. |

What this trainer lacks is refused, and never ignored: `SOLVER.IMS_PER_BATCH`, `SOLVER.REFERENCE_WORLD_SIZE`,
`INPUT.CROP`, `TEST.PRECISE_BN`, `TRAIN_ON_PRED_BOXES`, keypoints, precomputed proposals, other samplers, test-time
augmentation, batch norms with live statistics, and a norm or a single class in the mask head."""

_API_INTRODUCTION = """\
Each call does what a [command](commands.md) does, and [Python](python.md) shows them in use. `PathLike` is a string or
a `Path`, which may start with `~`. `PathOrPaths` is one of those, or a list of them."""
_CALLS = ("train", "load", "predict", "evaluate", "score", "suggest", "export_model", "add_cst_config")
_METHODS: dict[type, tuple[str, ...]] = {  # the classes that users meet, with the methods that are meant for them
    Trained: ("__call__",),
    Result: ("plot", "save"),
    cst_d2.CycleTrainer: (
        *("resume_or_load", "register_hooks", "train", "run_step", "every"),
        *("build_train_loader", "build_optimizer", "build_hooks", "build_writers", "build_evaluator"),
    ),
    UserError: (),
}


def pages() -> dict[Path, str]:
    """Returns the text of each reference page, by its file."""
    blocks_by_page = {"commands.md": _commands_page(), "config.md": _config_page(), "api.md": _api_page()}
    return {DOCS / name: "\n\n".join(blocks) + "\n" for name, blocks in blocks_by_page.items()}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (headings, *rows)]
    lines.insert(1, " | ".join("---" for _ in headings))
    return "\n".join(f"| {line} |" for line in lines)


def _commands_page() -> Iterator[str]:
    yield "# Commands"
    yield _NOTICE.format(source="the help in cst_d2/commands/")
    yield _COMMANDS_INTRODUCTION
    yield _parameter_table(_PROGRAM)
    for name, command in _PROGRAM.commands.items():
        yield f"## {name}"
        yield command.help
        yield f"```text\n{_usage(command)}\n```"
        yield _parameter_table(command)


def _usage(command: Any) -> str:
    """Returns a command with what it requires, and then what it may take."""
    required = [_spelling(parameter) for parameter in command.params if parameter.required]
    optional = {parameter.param_type_name: parameter for parameter in command.params if not parameter.required}
    options = ["[OPTIONS]"] if "option" in optional else []
    arguments = [_spelling(optional["argument"])] if "argument" in optional else []
    return " ".join(["cst-d2", command.name, *required, *options, *arguments])


def _spelling(parameter: Any) -> str:
    """Returns how a parameter is typed, such as `RUN`, `--resume` or `--out DIR`."""
    if parameter.param_type_name == "argument":
        return parameter.metavar
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    placeholder = _PLACEHOLDERS.get(_kind(parameter)[0].lower(), "NAME")
    return f"{flags} {parameter.metavar or placeholder}"


def _kind(parameter: Any) -> list[str]:
    """Returns the choices of an option, or else the name of its type alone."""
    shown, _help = parameter.get_help_record(typer.Context(_PROGRAM))
    kind = re.search(r"<(?:list\[)?([\w|-]+)", shown)
    return kind[1].split("|") if kind else ["str"]


def _parameter_table(command: Any) -> str:
    rows = []
    for parameter in sorted(command.params, key=lambda parameter: not parameter.required):
        sentences = [parameter.help or ""]
        if parameter.param_type_name == "option" and not parameter.is_flag:
            choices = _kind(parameter)
            if choices[0].lower() not in _PLACEHOLDERS:
                sentences.append(f"Choices: {', '.join(f'`{choice}`' for choice in choices)}.")
            if parameter.default is not None and "By default" not in sentences[0]:
                sentences.append(f"By default `{parameter.default}`.")
        elif parameter.default is True:
            sentences.append("It is on by default.")
        meaning = re.sub(r"(?<![`\w-])--[a-z][a-z-]*", r"`\g<0>`", " ".join(sentences))
        rows.append((f"`{_spelling(parameter)}`", meaning))
    return _table(("Argument", "Meaning"), rows)


def _config_page() -> Iterator[str]:
    cfg = get_cfg()
    defaults.add_cst_config(cfg)
    cfg.MODEL.DEVICE = "cuda"  # so that the page is the same on every machine
    descriptions = key_descriptions()

    def section(key: str) -> str:
        return key.partition(".")[0] if "." in key else "General"

    yield "# Config keys"
    yield _NOTICE.format(source="the comments in cst_d2/config/defaults.py")
    yield _CONFIG_INTRODUCTION
    for name, keys in groupby(descriptions, section):
        rows = [(f"`{key.removeprefix(name + '.')}`", _default(cfg, key), descriptions[key]) for key in keys]
        yield f"## {name}"
        yield _table(("Key", "Default", "Meaning"), rows)
    yield _STOCK_KEYS


def _default(cfg: CfgNode, key: str) -> str:
    value = config_value(cfg, key)
    return '`""`' if value == "" else f"`{value}`"


def key_descriptions() -> dict[str, str]:
    """Returns each dotted key that defaults.py sets, with the comment behind it or above it."""
    source = inspect.getsource(defaults)
    lines = source.splitlines()
    assignments = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]
    paths = {"cfg": "cfg"}  # of the local names that stand for a group of keys
    descriptions = {}
    for node in sorted(assignments, key=lambda node: node.lineno):
        target = ast.unparse(node.targets[0])
        if "." not in target:  # as in `semi = cfg.SEMISUPNET = CfgNode()` or `backbone = cfg.MODEL.BACKBONE`
            paths[target] = ast.unparse([*node.targets, node.value][1])
        elif ast.unparse(node.value) != "CfgNode()":
            group, _, name = target.partition(".")
            above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: node.lineno - 1]))
            comment_lines = [*reversed(list(above)), lines[node.lineno - 1]]
            comment = " ".join(line.partition("# ")[2] for line in comment_lines)
            descriptions[f"{paths[group]}.{name}".removeprefix("cfg.")] = comment.strip()
    return descriptions


def _api_page() -> Iterator[str]:
    yield "# Python API"
    yield _NOTICE.format(source="the docstrings")
    yield _API_INTRODUCTION
    for name in _CALLS:
        yield f"## {name}"
        yield _signature(f"cst_d2.{name}", getattr(cst_d2, name))
        yield from _docstring(getattr(cst_d2, name))
    for documented, methods in _METHODS.items():
        yield f"## {documented.__name__}"
        yield from _docstring(documented)
        is_exported = documented.__name__ in cst_d2.__all__
        yield f"It is imported from `{'cst_d2' if is_exported else documented.__module__}`."
        for name in methods:
            yield _signature(f"{documented.__name__}.{name}", getattr(documented, name))
            yield from _docstring(getattr(documented, name))


def _signature(name: str, function: Any) -> str:
    """Returns a code block with a function's parameters and result, as its source spells them."""
    source = inspect.cleandoc("\n" + inspect.getsource(function))
    definition: Any = ast.parse(source).body[0]
    header = ast.unparse(definition.args)
    parameters = [parameter.replace("=", " = ") for parameter in re.split(r", (?![^\[(]*[\])])", header)]
    parameters = [parameter for parameter in parameters if parameter not in ("self", "cls")]
    result = ast.unparse(definition.returns)
    text = f"{name}({', '.join(parameters)}) -> {result}"
    if len(text) > _LONGEST_SIGNATURE:
        text = f"{name}(\n{''.join(f'    {parameter},\n' for parameter in parameters)}) -> {result}"
    return f"```pyi\n{text}\n```"


def _docstring(documented: Any) -> Iterator[str]:
    """Yields a docstring in Google's style as blocks of Markdown."""
    for section in griffe.Docstring(inspect.getdoc(documented) or "").parse("google", warnings=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes" as kind:
                rows = [(f"`{item.name}`", item.description) for item in section.value]
                yield _table(("Argument" if kind == "parameters" else "Attribute", "Meaning"), rows)
            case "returns":
                yield "**Returns:** " + " ".join(item.description for item in section.value)
            case "raises":
                yield from (f"**Raises** `{item.annotation}`: {item.description}" for item in section.value)
            case kind:
                raise ValueError(f"The docstring of {documented} has a section of the unknown kind {kind}.")


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
