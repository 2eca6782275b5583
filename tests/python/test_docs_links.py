"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The page's own ids, and those that GitHub gives to its headings."""
    names = re.findall(r'<a id="(.+?)">', prose(page))
    for heading in re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE):
        names.append(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-"))
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def test_every_link_resolves():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
    assert len(pages) > 2
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `ingot.op`, again\n\n```sh\n# a comment\n```\n## Twice\n## Twice\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](other.md#ingotop-again) [b](#top) [c](other.md#twice-1) `kernel[grid](x)` [d](https://a.invalid)\n"
        "[e](gone.md) [`f`](other.md#a-comment) [g](#twice)\n"
    )
    assert broken_links(page) == ["gone.md", "other.md#a-comment", "#twice"]
