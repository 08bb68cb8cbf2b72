# SPDX-License-Identifier: Apache-2.0
"""Checks that the manual agrees with the repository: its links, paths, names and programs."""

import functools
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
PRODUCT = "core", "ipc", "cuda", "cli", "python", "proto"
FOLDERS = *PRODUCT, "bench", "cmake", "examples", "packaging", "scripts", "tests", ".ci", ".github"


@functools.cache
def sources(*folders):
    """Returns the text of each file in those folders, apart from caches and pinned releases."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {
        path: path.read_text(errors="replace")
        for path in paths
        if path.is_file() and not {"__pycache__", "pinned"} & set(path.relative_to(ROOT).parts)
    }


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for link, path, anchor in re.findall(r"\]\((([^):#]*)#?([^):]*))\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = README.read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_cited_paths_exist():
    # A path that starts with a top-level folder is complete. Other paths may leave out their start.
    complete = rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, FOLDERS))}|docs)/[\w./*-]*(?<!\.)"
    partial = r"[\w/]+(?:\.(?:[ch]pp|pyi?|pml|proto)|/)"
    known = "".join(f"{path}\n" for path in sources(*FOLDERS))
    missing = []
    for page in README, *MANUAL:
        paths = [path for path in re.findall(complete, page.read_text()) if "NAME" not in path]
        missing += [(page.name, path) for path in paths if not any(ROOT.glob(path))]
        paths = [span for span in code_spans(page) if re.fullmatch(partial, span)]
        missing += [(page.name, path) for path in paths if f"/{path}" not in known]
    assert missing == []


def test_pages_that_the_sources_cite_exist():
    cited = re.findall(r"\bdocs/[\w/-]+\.(?:md|svg)", "".join(sources(*FOLDERS).values()))
    assert cited
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_names_that_the_internals_cite_are_in_the_source():
    words = set(re.findall(r"\w+", "".join(sources(*FOLDERS).values())))
    words |= {"addr2line", "cudaMalloc"}  # These names belong to other projects.
    missing = [
        (page.name, span)
        for page in sorted(ROOT.glob("docs/internals/*.md"))
        for span in code_spans(page)
        if re.fullmatch(r"[A-Za-z_]\w*(::\w+)*", span) and not words.issuperset(span.split("::"))
    ]
    assert missing == []


def test_quoted_errors_are_in_the_source():
    # A long message is several literals in a row.
    source = re.sub(r'"\s+f?"', "", "".join(sources(*PRODUCT).values()))
    cells = re.findall(r"(?m)^\| (`.*?) \|", prose(ROOT / "docs/reference/errors.md"))
    quoted = [part.strip() for part in re.findall(r"[^`…]+", "".join(cells)) if part != ", "]
    assert len(quoted) > 30
    assert [part for part in quoted if part not in source] == []


def test_shown_programs_equal_the_examples_that_the_tests_run():
    # A comment such as <!-- examples/producer.cpp --> marks the code block that follows it.
    text = "".join(page.read_text() for page in PAGES)
    shown = re.findall(r"(?ms)^<!-- (examples/\S+) -->\n```\w+\n(.*?)^```$", text)
    assert len(shown) == text.count("<!-- examples/") >= 7
    for path, code in shown:
        _licence, program = (ROOT / path).read_text().split("\n", 1)
        assert code == program, f"the manual's copy of {path} is out of date"


def test_the_python_api_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/python-reference"))
    is_current = script["PAGE"].read_text() == script["render"]()
    assert is_current, "a docstring or a signature has changed: run scripts/python-reference"
