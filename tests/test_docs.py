"""What the docs say of the tree is true."""

import re
from pathlib import Path

import pytest

from ekiden.core.sequence import TRANSITIONS, Cause

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_in_a_page_exists(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.read_text())
    homes = (ROOT, ROOT / "src", ROOT / "src/ekiden")
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_between_pages_has_its_target(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_state_diagram_is_the_table_of_transitions():
    drawn = re.findall(r"(\w+) --> (\w+): (\w+)", (ROOT / "docs/architecture.md").read_text())
    assert set(drawn) == {
        (before.name, after.name, cause.name)
        for (before, cause), after in TRANSITIONS.items()
        if cause is not Cause.CLOSE
    }
