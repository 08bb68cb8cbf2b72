# SPDX-License-Identifier: Apache-2.0
"""The manual's links lead somewhere, and the errors that it quotes exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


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
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_quoted_errors_are_in_the_source():
    patterns = "*/src/**/*.[ch]pp", "*/in*/tensorlease/**/*.hpp", "python/tensorlease/**/*.py"
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    # A long message is several literals in a row.
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    cells = re.findall(r"(?m)^\| (`.*?) \|", prose(ROOT / "docs/reference/errors.md"))
    quoted = [part.strip() for part in re.findall(r"[^`…]+", "".join(cells)) if part != ", "]
    assert len(quoted) > 30
    assert [part for part in quoted if part not in source] == []
