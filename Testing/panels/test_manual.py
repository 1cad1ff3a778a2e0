"""The manual's examples for Slicer's console run, and the tutorials name controls that exist."""

import re

import pytest

import manual
from panels.prior_driver import write_cases

EXAMPLES = [
    (page, code) for page in manual.PAGES for _, code in manual.find_code_blocks(page) if manual.needs_slicer(code)
]
SLICERS_OWN = {"File", "Download Sample Data", "Save Data", "View", "Python Console"}


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
@pytest.mark.usefixtures("short_training")
def test_the_console_examples_run(page, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_cases(tmp_path, scans=True)[0].rename("outlines")
    exec(compile(code, page, "exec"), {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", [page for page in manual.PAGES if page.startswith("tutorial")])
def test_the_tutorials_name_controls_that_exist(page):
    sources = [path for pattern in ("*.py", "*Lib/*.py", "*/UI/*.ui") for path in manual.ROOT.glob(f"SpAEM*/{pattern}")]
    code = "".join(path.read_text("utf-8") for path in sources)
    shown = {label.split(" (")[0] for label in re.findall(r'(?:<string>|(?<=")(?=\w))([^<"\n]+?):?[<"]', code)}
    shown |= {path.stem for path in manual.ROOT.glob("SpAEM*/Resources/Icons/*.png")}
    bold = re.findall(r"\*\*(.+?)\*\*", " ".join(manual.read_prose(page).split()))
    assert bold
    assert {name.split(" (")[0] for names in bold for name in names.split(" > ")} - SLICERS_OWN - shown == set()
