"""The repository's Markdown pages, taken apart."""

import re
from typing import NamedTuple

from builders import ROOT

PAGES = sorted(
    path.relative_to(ROOT) for folder in ["", "docs/", "bench/", "fuzz/"] for path in ROOT.glob(f"{folder}*.md")
)
MARK = r"(?:<!-- (?:not run: (?P<excuse>.+?)|from: (?P<source>\S+)) -->\n+)?"
FENCE = re.compile(rf"^{MARK}```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)```$", re.M)


class Block(NamedTuple):
    line: int
    language: str
    code: str
    excuse: str | None
    source: str | None


def blocks(page):
    text = (ROOT / page).read_text()
    return [Block(text.count("\n", 0, it.start("code")), **it.groupdict()) for it in FENCE.finditer(text)]


def prose(page):
    return FENCE.sub("", (ROOT / page).read_text())


def links(page):
    """Each link within the repository, as a path and an anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((ROOT / page.parent / (path or page.name)).resolve(), anchor) for path, anchor in targets]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
