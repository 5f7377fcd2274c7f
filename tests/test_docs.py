"""The examples in the docs run. Those in docstrings run as doctests."""

import re
from pathlib import Path

import jax
import pytest

import optax_ext as ox

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.thorough]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [*map(case, filter(examples, PAGES))])
def test_examples(page):
    names = {}
    try:
        for example in examples(page):
            exec(example, names)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_every_public_name_is_documented():
    text = " ".join(page.read_text() for page in PAGES)
    assert [name for name in ox.__all__ if not re.search(rf"\b{name}\b", text)] == []
