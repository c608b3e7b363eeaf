"""The examples in the manual and in the docstrings run, and print what they show."""

import doctest
import inspect
import operator
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jfloat as jf
from jfloat.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
TRANSCRIPT_PATTERN = re.compile(r"```console\n\$ jfloat (.*?)\n(.*?)```", re.DOTALL)
SUBMODULES = ("lm", "optim")
PUBLIC_NAMES = [name for name in jf.__all__ if name not in SUBMODULES] + [
    f"{module}.{name}" for module in SUBMODULES for name in getattr(jf, module).__all__
]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_page_examples_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    # The examples are users' programs, which run under JAX's default promotion rules.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for code, expected_output in EXAMPLE_PATTERN.findall(page.read_text("utf-8")):
            exec(compile(code, page.name, "exec"), namespace)
            assert capsys.readouterr().out == expected_output


def test_commands_print_documented_output():
    transcripts = [t for page in PAGES for t in TRANSCRIPT_PATTERN.findall(page.read_text("utf-8"))]
    assert transcripts
    for command, expected_output in transcripts:
        assert CliRunner().invoke(app, command).stdout.split() == expected_output.split()


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_has_arguments_result_and_passing_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    member = operator.attrgetter(name)(jf)
    docstring, parameters = inspect.getdoc(member), inspect.signature(member).parameters
    arguments_section = docstring.partition("Args:")[2].partition("Example:")[0]
    assert [p for p in parameters if not re.search(rf"\b{p}\b", arguments_section)] == []
    returns_value = inspect.isfunction(member) and member.__annotations__["return"] not in (
        None,
        "None",
    )
    assert "Returns:" in docstring or not returns_value
    assert ">>>" in docstring

    # For a class, this also finds the examples of its own and its inherited methods.
    owners = [
        cls for cls in getattr(member, "__mro__", [member]) if cls.__module__.startswith("jfloat")
    ]
    runner = doctest.DocTestRunner()
    for owner in owners:
        for test in doctest.DocTestFinder().find(
            owner, globs={"jf": jf, "jax": jax, "jnp": jnp, "np": np}
        ):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_reference_lists_every_public_name():
    listed = set(re.findall(r"`([\w.]+)[(`]", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert set(PUBLIC_NAMES) - listed == set()


def test_links_resolve_to_files_and_headings():
    for page in PAGES:
        prose = re.sub(r"(`+).*?\1", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to #{anchor}"
