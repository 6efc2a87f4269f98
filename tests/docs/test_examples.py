"""The commands and code blocks of the manual. The tutorial and the notebook are run, and all others are parsed.

The Python of docs/extending.md and docs/export.md is also run, by the tests of the trainer and of exporting.
"""

import ast
import inspect
import json
import os
import re
import shlex
import subprocess
import textwrap
import tomllib
from importlib import import_module

import nbformat
import pytest
import typer
import yaml
from build_site import PAGES
from helpers import ROOT, TINY_DEFAULT, metrics
from nbclient import NotebookClient
from typer.testing import CliRunner

import cst_d2
from cst_d2.commands.app import app
from cst_d2.config.files import load_config
from cst_d2.datasets.generated import write_shapes
from cst_d2.engine.launch import argument_parser
from cst_d2.rounds.settings import load_settings
from cst_d2.utils.dotted import as_pairs

PROGRAM = typer.main.get_command(app)
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
TINY_RUN = TINY_DEFAULT | {"MODEL.BACKBONE.DETAIL_WEIGHTS": "", "INPUT.MAX_SIZE_TEST": 64, "SOLVER.MAX_ITER": 4}


def blocks(page):
    return [(language, textwrap.dedent(code)) for language, code in BLOCK.findall(page.read_text())]


def commands(script):
    """Yields the words of each command in a shell script, up to any pipe or redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r" (?:&&|;) ", line):
            words = shlex.split(re.split(r" [|>] ", command)[0], comments=True)
            if words:
                yield words


def parse_command(words):
    """Hands a command of this project to its own parser, with the configs and the keys that it names."""
    for position, word in enumerate(words):
        arguments = words[position + 1 :]
        if word.endswith("cst-d2"):
            return parse_cst_d2(arguments)
        if word == "train_net.py":
            options = argument_parser().parse_args(arguments)
            file = options.config_file if options.config_file.startswith("configs/") else "configs/base.yaml"
            return load_config(ROOT / file, options.opts)
        if word.startswith(("benchmarks/", "tools/", "datasets/")) and word.endswith(".py"):
            source = (ROOT / word).read_text()  # these scripts parse only when they run
            assert [flag for flag in arguments if flag.startswith("--") and f'"{flag}"' not in source] == []
    return None


def parse_cst_d2(arguments):
    while arguments[0] == "--import":
        arguments = arguments[2:]
    name, *arguments = arguments
    if name in ("--help", "--version") or "--help" in arguments:
        return
    options = PROGRAM.commands[name].make_context(name, arguments).params
    settings = list(options.get("settings") or ())
    if name == "rounds" and (ROOT / options["config_file"]).exists():
        load_settings(ROOT / options["config_file"], settings)
    elif name == "train" and settings:
        load_config(ROOT / "configs/custom/vit_small.yaml", settings)


def parse_shell(script):
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for words in commands(script):
        parse_command(words)


def parse_python(code):
    """Checks that what the code imports of this package exists, and that its calls fit their signatures."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cst_d2"):
            assert all(hasattr(import_module(node.module), alias.name) for alias in node.names)
        if isinstance(node, ast.Call) and re.fullmatch(r"cst_d2\.\w+", ast.unparse(node.func)):
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            inspect.signature(getattr(cst_d2, node.func.attr)).bind(*node.args, **keywords)


PARSERS = {"sh": parse_shell, "python": parse_python, "yaml": yaml.safe_load, "json": json.loads, "toml": tomllib.loads}
NOT_CODE = ("text", "pyi", "csv", "bibtex")  # pyi is for the signatures that the reference takes from the code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_code_block_parses(page):
    for language, code in blocks(page):
        assert language in (*PARSERS, *NOT_CODE), f"This block needs a language:\n{code}"
        if language in PARSERS:
            PARSERS[language](code)


@pytest.mark.parametrize(
    "script",
    [
        "./run cst-d2 trian --out run",
        "cst-d2 train --labelled a.json --out run",
        "cst-d2 train --labeled a.json --out run SOLVER.MAX_ITERS 3",
        "cst-d2 predict run images",
        "python train_net.py --config-file configs/absent.yaml",
        "python benchmarks/step.py --absent",
    ],
)
def test_a_wrong_command_does_not_parse(script):
    with pytest.raises(Exception, match=r"trian|labelled|MAX_ITERS|out|absent"):
        parse_shell(script)


def test_the_options_that_sentences_name_exist():
    unknown = []
    for page in set(PAGES) - {ROOT / "CHANGELOG.md"}:  # which also names those that are gone
        for name, rest in re.findall(r"`cst-d2\s+([a-z]+)\b([^`]*)`", BLOCK.sub("", page.read_text())):
            flags = {flag for option in PROGRAM.commands[name].params for flag in option.opts + option.secondary_opts}
            unknown += [(page.name, flag) for flag in set(re.findall(r"--[a-z-]+", rest)) - {*flags, "--help"}]
    assert unknown == []


def has_used_unlabeled_images(run):
    return any("loss/unlabeled" in line for line in metrics(run))


def test_the_tutorial_runs_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cst_d2.planning.demo_data._IMAGE_COUNTS", {"labeled": 4, "unlabeled": 12, "val": 8})
    script = "".join(code for language, code in blocks(ROOT / "docs/tutorial.md") if language == "sh")
    for program, *arguments in commands(script):
        assert program == "cst-d2"
        if arguments[0] == "train":
            arguments += map(str, as_pairs(TINY_RUN))
        outcome = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
    assert has_used_unlabeled_images(tmp_path / "run1")


def test_the_notebook_trains_and_shows_the_verdict_and_a_picture(tmp_path):
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", as_version=4)
    for seed, (name, count) in enumerate({"a": 4, "b": 3, "c": 2}.items()):
        write_shapes(tmp_path / name, count, seed, size=64)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += (
        "\nimport os; assert all(map(os.path.exists, [LABELED, UNLABELED, VAL]))"
        f"\nLABELED, UNLABELED, VAL, SETTINGS = 'a.json', 'b', 'c.json', SETTINGS | {TINY_RUN}"
    )
    client = NotebookClient(notebook, skip_cells_with_tag="install", resources={"metadata": {"path": tmp_path}})
    client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    assert has_used_unlabeled_images(tmp_path / "output/run1")
    assert "class=&quot;verdict" in shown[0]["text/html"] and "image/jpeg" in shown[1]
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.findall(r".*\.py:\d+: \w*Warning.*", printed) == []  # Python's; ours rightly remark on so few images
