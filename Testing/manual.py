"""The pages of the manual and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
FENCE = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^ *```$")
# These install, build, train, or are the tests and benchmarks themselves. Only their paths are checked.
NOT_RUN = re.compile(
    r"pip install |git clone |cd |cmake |ctest |Slicer |\.ci/run|python3? Testing/|python -m spaem.training"
)


def read_page(page):
    return PAGES[page].read_text("utf-8")


def read_prose(page):
    return FENCE.sub("", read_page(page))


def find_code_blocks(page):
    """Return the language and content of each fenced code block."""
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in FENCE.findall(read_page(page))]


def needs_slicer(code):
    return bool(re.search(r"(?m)^(from|import) (SpAEM|slicer)", code))
