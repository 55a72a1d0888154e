"""Runs the examples in docstrings, the README and the manual."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest

import keras_seqops
from keras_seqops import layers, ops
from tests.frameworks import BACKEND, show
from tests.processes import ROOT

PUBLIC = [getattr(package, name) for package in (ops, layers) for name in package.__all__]
WITH_EXAMPLES = [item for item in PUBLIC if item not in (ops.Packed, ops.Padded)]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "item", [*WITH_EXAMPLES, keras_seqops.kernels.use], ids=lambda item: item.__name__
)
def test_docstring(item):
    names = {"keras": keras, "np": np, "ops": ops, "show": show, item.__name__: item}
    test = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    """A block that starts with `# tensorflow backend` runs only there."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        backend = re.match(r"# (\w+) backend", block)
        if not backend or backend[1] == BACKEND:
            exec(compile(block, page.name, "exec"), names)


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [item.__name__ for item in PUBLIC if f"{item.__name__}(" not in text] == []


def test_only_the_interface_is_public():
    for name in ("", ".ops", ".layers", ".data", ".kernels"):
        package = importlib.import_module(f"keras_seqops{name}")
        modules = [module.name for module in pkgutil.iter_modules(package.__path__)]
        assert {n for n in [*vars(package), *modules] if n[0] != "_"} == set(package.__all__)
