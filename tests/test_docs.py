import re

import pytest

from tools import performance

PAGES = [performance.ROOT / "README.md", *sorted(performance.ROOT.glob("docs/*.md"))]


def test_the_figures_are_those_of_the_committed_results():
    stale = [path.name for path, content in performance.pages().items() if path.read_text() != content]
    assert not stale, "run python -m tools.performance"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
