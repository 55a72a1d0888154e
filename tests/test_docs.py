"""Runs the examples in docstrings, the README and the manual."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

import keras_seqops
from keras_seqops import data, layers, ops
from tests.frameworks import BACKEND, once_per_backend
from tests.processes import ROOT

pytestmark = once_per_backend
PUBLIC = [getattr(package, name) for package in (ops, layers, data) for name in package.__all__]
PUBLIC += [
    keras_seqops.unpad,
    keras_seqops.audit,
    keras_seqops.predict,
    keras_seqops.stream,
    keras_seqops.generate,
    keras_seqops.kernels.use,
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("item", PUBLIC, ids=lambda item: item.__name__)
def test_a_docstring_explains_each_argument_and_its_example_runs_when_pasted(item):
    text = inspect.getdoc(item)
    described = re.findall(r"^    \**(\w+):", text.partition("Args:")[2], re.MULTILINE)
    signature = inspect.signature(item.__init__ if item.__name__ in layers.__all__ else item)
    assert set(signature.parameters) - {"self", "kwargs"} <= set(described)
    assert "Returns:" in text
    test = doctest.DocTestParser().get_doctest(text, {}, item.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.slow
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
