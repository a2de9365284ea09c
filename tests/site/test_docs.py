"""In the README and the pages under docs/, examples run and links lead somewhere."""

import re
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCE = re.compile(
    r"(?P<not_run><!-- not run -->\s*?)?^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|\b(?:src|srcset|href)=\"([^\"]+)\"")


def examples(page):
    """(code, whether to run it) for each Python block. A traceback shows the page's own line numbers."""
    text = page.read_text()
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start("code"))
            yield compile(lines_before + dedent(block["code"]), page, "exec"), not block["not_run"]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ +(.+?) *$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for match in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = urlsplit(match[1] or match[2])
        if not (link.scheme or link.netloc):
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
                yield link.geturl()


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.django_db
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name)
def test_examples_run(page, tmp_path, monkeypatch, settings):
    settings.TASKS = {"default": {"BACKEND": "django_sched.backend.SchedBackend"}}
    monkeypatch.chdir(tmp_path)
    blocks, namespace = list(examples(page)), {"__name__": "example"}

    assert len(blocks) == page.read_text().count("```python")
    for code, runs in blocks:
        if runs:
            exec(code, namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    assert list(broken_links(page)) == []
