"""The docs' Python examples run, and their links lead somewhere."""

import re
from urllib.parse import unquote, urlsplit

import checkout
import pytest
from forked import run_script
from markdown_it import MarkdownIt

PAGES = [checkout.ROOT / "README.md", *sorted((checkout.ROOT / "docs").rglob("*.md"))]
NOT_RUN = "<!-- not run -->"
MARKDOWN = MarkdownIt("commonmark").enable("table")


def examples(text):
    """A page's Python blocks as one script, on the lines that they have in the page."""
    lines = text.splitlines()
    script = [""] * len(lines)
    for token in MARKDOWN.parse(text):
        if token.type == "fence" and token.info.strip() == "python":
            fence, code = token.map[0], token.content.splitlines()
            if fence == 0 or lines[fence - 1].strip() != NOT_RUN:
                script[fence + 1 : fence + 1 + len(code)] = code
    return "\n".join(script).rstrip()


def anchors(page):
    tokens = MARKDOWN.parse(page.read_text())
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]*)"', MARKDOWN.render(page.read_text())):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and unquote(url.fragment) not in anchors(target)
        ):
            yield link


def page_name(page):
    return str(page.relative_to(checkout.ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page.read_text())], ids=page_name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    script = tmp_path / "examples_from_page.py"
    script.write_text(examples(page.read_text()))
    status, printed = run_script(script)
    assert status == 0, f"line numbers are those of {page_name(page)}:\n{printed[-4000:]}"


def test_an_example_that_raises_fails(tmp_path):
    (tmp_path / "bad.py").write_text("1 / 0")
    status, printed = run_script(tmp_path / "bad.py")
    assert status == 1 and "ZeroDivisionError" in printed


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_only_python_blocks_that_can_run_are_examples():
    page = f"```python\na = 1\n```\n{NOT_RUN}\n```python\nb\n```\n```sh\nc\n```\n- item\n  ```python\n  d = a\n  ```\n"
    assert {number: line for number, line in enumerate(examples(page).split("\n"), 1) if line} == {
        2: "a = 1",
        13: "d = a",
    }


def test_missing_files_and_headings_are_broken_links(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('# A `b` c\n[1](#a-b-c) [2](page.md#d) ![3](x.png) <img src="y.gif"> [4](https://example.org/z)\n')
    assert list(broken_links(page)) == ["page.md#d", "x.png", "y.gif"]
