"""The manual's examples run, its links lead somewhere, and it covers all that is registered."""

import itertools
import re
import shlex
import subprocess
from urllib.parse import unquote, urlsplit

import checkout
import manual
import pytest
import yaml
from forked import run_script
from markdown_it import MarkdownIt

import rollhouse
from rollhouse.api.registry import AGENTS, MODELS, agent_class
from rollhouse.cli import COMMANDS
from rollhouse.envs.wrappers import WRAPPERS
from rollhouse.ids import NATIVE_ENVS

PAGES = [checkout.ROOT / "README.md", *sorted((checkout.ROOT / "docs").rglob("*.md"))]
NOT_RUN = "<!-- not run -->"
MARKDOWN = MarkdownIt("commonmark").enable("table")
SITE = yaml.safe_load((checkout.ROOT / "mkdocs.yml").read_text())
TUTORIALS = [name.removesuffix(".md") for section in SITE["nav"] for name in section.get("Tutorials", ())]
# `make test` runs these pages' commands, and only parses the others', which `make test-all` runs.
QUICK = ("README", *TUTORIALS, "envs", "training", "tuning")
# It leaves the Python of the methods' pages to `make test-all` too: they fit models that the methods' own tests fit.
LONG = re.findall(r"([\w-]+)\.md", str([section.get("Methods") for section in SITE["nav"]]))
LONG += ["exports", "simulators"]  # and these start other libraries, as the bridges' own tests do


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


def commands(text):
    """Each shell command of a page, with its line there, counted from 0."""
    for token in MARKDOWN.parse(text):
        if token.type == "fence" and token.info.strip() == "sh":
            yield from ((token.map[0] + 1 + number, line) for number, line in manual.lines_of(token.content))


def with_commands(page):
    """The page as a reader follows it: Python and shell examples in their order, in one folder."""
    text = page.read_text()
    script = examples(text).split("\n") + [""] * text.count("\n")
    script[0] = f"import manual; manual.prepare({page.stem!r}, {examples(text)!r})"
    for number, line in commands(text):
        script[number] = f"manual.shell({line!r})"
    return "\n".join(script)


def follow(page, source, folder, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder / "minari"))
    script = folder / "examples_from_page.py"
    script.write_text(source)
    status, printed = run_script(script)
    assert status == 0, f"line numbers are those of {page_name(page)}:\n{printed[-4000:]}"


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
        # The reference's anchors are generated, so `make docs` checks those.
        has_headings = target.suffix == ".md" and target.parent.name != "api"
        if not target.exists() or (url.fragment and has_headings and unquote(url.fragment) not in anchors(target)):
            yield link


def page_name(page):
    return str(page.relative_to(checkout.ROOT))


WITH_SHELL = [page for page in PAGES if any(commands(page.read_text()))]
WITH_OURS = [page for page in PAGES if any(manual.runs_here(line) for _, line in commands(page.read_text()))]
FOLLOWED = [page for page in WITH_OURS if page.stem in QUICK]
WITH_PYTHON = [page for page in PAGES if page not in FOLLOWED and examples(page.read_text())]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in LONG)) for page in WITH_PYTHON], ids=page_name
)
def test_examples_run(page, tmp_path, monkeypatch):
    follow(page, examples(page.read_text()), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page in FOLLOWED else pytest.mark.slow) for page in WITH_OURS],
    ids=page_name,
)
def test_a_page_can_be_followed_with_small_budgets(page, tmp_path, monkeypatch):
    follow(page, with_commands(page), tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [page for page in WITH_SHELL if page.stem != "extending"], ids=page_name)
def test_commands_parse_and_name_what_exists(page):
    for _, line in commands(page.read_text()):
        program, first, *_ = shlex.split(line)
        if "--help" in (words := manual.arguments_of(line) or []):
            with pytest.raises(SystemExit, match=r"^0$"):
                manual.parse(words)
        elif words:
            values = manual.parse(words)
            assert not re.match("rollhouse/(?!NetHack)", values.get("env") or "") or values["env"] in NATIVE_ENVS, line
            assert {spec.partition(":")[0] for spec in values.get("wrap", ())} <= {*WRAPPERS}, line
        elif program == "make":
            subprocess.run(["make", "--dry-run", first], cwd=checkout.ROOT, check=True, capture_output=True)
        elif program == "python":
            assert (checkout.ROOT / first).is_file(), line
        else:
            assert program in ("export", "pip"), line


@pytest.mark.parametrize("line", ["eval a --episods 1", "train ppo --env a --preset none", "record expert", "evl a"])
def test_a_wrong_command_does_not_parse(line):
    with pytest.raises(SystemExit, match=r"^2$"):
        manual.parse(line.split())


def test_a_command_may_span_lines_and_end_in_a_comment():
    page = "# A\n\n```sh\nmake a   # b\nrollhouse c \\\n    --d '#e f'\nmake g\n```\n"
    assert list(commands(page)) == [(3, "make a"), (4, "rollhouse c --d '#e f'"), (6, "make g")]


def test_the_index_links_to_every_page():
    index = checkout.ROOT / "docs/index.md"
    assert [page.name for page in index.parent.glob("*.md") if f"({page.name})" not in index.read_text()] == [
        index.name
    ]


def test_the_reference_has_every_module_that_an_example_imports_from():
    text = "\n".join(page.read_text() for page in PAGES)
    shown = set(re.findall(r"^::: (\S+)", text, re.M))
    for module, first in re.findall(r"^from (rollhouse\S*) import (\w+)", text, re.M):
        assert shown & {module, f"{module}.{first}"}, module


def test_the_table_for_sb3_users_names_settings_that_exist():
    ours = {name for agent in ("ppo", "hasac") for name in agent_class(agent).Config.setting_names()}
    rows = re.findall(r"^\|.*\|(.*)\|$", (checkout.ROOT / "docs/from-sb3.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) - ours == {"ppo", "hasac"}


def test_every_command_agent_model_wrapper_and_extra_is_in_the_manual():
    def missing(names, pattern, *stems):
        text = "".join(page.read_text() for page in PAGES if not stems or page.stem in stems)
        return [name for name in names if not re.search(pattern.format(name), text)]

    assert missing(COMMANDS, "`{}`", "commands") == []
    assert missing(AGENTS, "train {} ") == missing(MODELS, "fit {}[ `]") == []
    assert missing(WRAPPERS, "`{}[`:[]", "wrappers") == []
    assert missing(checkout.PYPROJECT["project"]["optional-dependencies"], "`{}`", "quick-start") == []


def test_the_table_of_envs_describes_every_id():
    rows = {}
    for pattern, cells in re.findall(r"^\| \[`(.*)`\]\(.*?\) (.*)", (checkout.ROOT / "docs/envs.md").read_text(), re.M):
        choices = [part.split(",") for part in re.split("[{}]", pattern)]
        rows |= {"".join(parts): cells.replace(" ", "").split("|")[2:-1] for parts in itertools.product(*choices)}
    assert rows.keys() == NATIVE_ENVS.keys()
    for name, row in rows.items():
        with rollhouse.make(name, device="cpu", **({"rgb": False} if name.startswith("Lang") else {})) as env:
            env.reset()
            try:
                expert = env.expert_action() is not None
            except rollhouse.RollhouseError:
                expert = False
            space = env.team.action_spaces[0] if env.team else env.action_space
            agents = len(env.team.names) if env.team else 1
            assert row == [str(agents), type(space).__name__, str(env.max_episode_steps), "Yes" * expert], name


def test_the_table_of_methods_has_38_with_a_page_each():
    rows = re.findall(r"^\| \[(.*?)\]\((.*?)\)", (checkout.ROOT / "docs/methods.md").read_text(), re.M)
    assert len(dict(rows)) == len(rows) == 38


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
