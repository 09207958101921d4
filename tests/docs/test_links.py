import pytest
from pages import PAGES, anchors, links

from builders import ROOT


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    broken = [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in links(page) if path != ROOT / page}
    assert [page for page in PAGES if ROOT / page not in linked and str(page) != "README.md"] == []
