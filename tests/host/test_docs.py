"""The manual's links lead somewhere, and the files, modules and variables that it names exist."""

import contextlib
import io
import re
from functools import cache
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from anycard import cli
from support.servers import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = "benchmarks|compose|configs|docs|images|kit|patches|scripts|src|tests|tools|\\.ci"
PATH = re.compile(rf"(?<![\w./-])(?:{FOLDERS})/[\w./*-]*[\w*/]")
MODULE = re.compile(r"(?<![\w./-])anycard(?:_engine)?(?:\.\w+)+")
# These look like paths or modules, but are an image's labels and files that a reader makes.
NOT_SOURCE = {"anycard.isa", "anycard.yaml", "compose/TARGET.yaml"}
VARIABLE = re.compile(r"\bANYCARD_[A-Z_]+")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
TAKE_OTHERS_FLAGS = ("up", "check", "pull", "vllm", "python", "image")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def tokens(page):
    return [token for block in blocks(page) for token in [block, *(block.children or [])]]


def code(page):
    return "\n".join(t.content for t in tokens(page) if t.type in ("code_inline", "fence"))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    titles = [b.content for a, b in pairwise(blocks(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Each relative link, as the file that it leads to and its anchor."""
    urls = [urlsplit(t.attrs["href"]) for t in tokens(page) if t.type == "link_open"]
    return [
        ((page.parent / (url.path or page.name)).resolve(), url.fragment)
        for url in urls
        if not url.scheme
    ]


def is_defined(dotted):
    """Reads the source, because the plugin's modules cannot be imported without vLLM."""
    path, parts = ROOT / "src", dotted.split(".")
    while parts and (path / parts[0]).is_dir():
        path /= parts.pop(0)
    is_file = parts and (path / f"{parts[0]}.py").exists()
    module = path / (f"{parts.pop(0)}.py" if is_file else "__init__.py")
    return module.exists() and all(re.search(rf"\b{name}\b", module.read_text()) for name in parts)


@each_page
def test_links_and_anchors_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


@each_page
def test_named_paths_exist(page):
    named = set(PATH.findall(code(page))) - NOT_SOURCE
    assert [path for path in sorted(named) if not any(ROOT.glob(path))] == []


@each_page
def test_python_files_are_named_from_the_root(page):
    """A shortened path would escape the test above. vLLM's files start with vllm/ or csrc/."""
    files = re.findall(r"[\w.-]+/[\w./-]+\.py\b", code(page))
    assert [f for f in files if not (PATH.match(f) or f.startswith(("vllm/", "csrc/")))] == []


@each_page
def test_named_modules_exist(page):
    named = set(MODULE.findall(code(page))) - NOT_SOURCE
    assert [name for name in sorted(named) if not is_defined(name)] == []


@each_page
def test_named_make_targets_exist(page):
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set(re.findall(r"\bmake ([a-z-]+)", code(page))) - targets == set()


@cache
def help_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as said, pytest.raises(SystemExit):
        cli.main([*words, "--help"])
    return set(FLAG.findall(said.getvalue()))


@each_page
def test_named_flags_exist(page):
    for command, rest in re.findall(r"\banycard ([a-z]+) ([^\n|#;&]*)", code(page)):
        if command in cli.COMMANDS and command not in TAKE_OTHERS_FLAGS:
            words = [command, *rest.split()[:1]] if command == "render" else [command]
            assert set(FLAG.findall(rest)) <= help_of(*words), (command, rest)


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {target for target, _ in links(README)} == set()


def test_the_reference_lists_exactly_the_variables_in_the_source():
    used = {
        name for file in ROOT.glob("src/**/*.py") for name in VARIABLE.findall(file.read_text())
    }
    assert set(VARIABLE.findall((ROOT / "docs/reference/environment.md").read_text())) == used


def test_pages_that_the_source_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("kit/*.py"), *ROOT.glob("configs/*.yaml")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in sorted(named) if not (ROOT / page).exists()] == []
