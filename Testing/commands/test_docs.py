"""The manual's examples run, and the options, pages and pictures that it names exist."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import manual
from commands.support import save_image
from spaem.core.image import Image, find_bounding_region
from spaem.phantoms.ultrasound import ultrasound_phantom
from stills import extract_still

SELF_CONTAINED_PAGES = ("tutorial", "python-api")
REDUCED_SIZE_OPTIONS = {"experiments": ["--phantoms", 2, "--trials", 3]}


@pytest.fixture
def example_files(tmp_path, sweep, brain):
    """The files that the examples name. The gland is centred on the origin, where their box is."""
    gland = sweep[1].cropped(find_bounding_region(sweep[1].array))
    affine = sweep[0].affine - np.outer([*gland.centre, 0], [0, 0, 0, 1])
    image, labels = (Image(part.array, affine) for part in sweep)
    for name, part in (("scan", image), ("truth", labels), ("images/a", image), ("labels/a", labels)):
        save_image(tmp_path / f"{name}.nrrd", part)
    for name, part in (("images/b", image), ("labels/b_seg", labels)):
        save_image(tmp_path / f"{name}.nrrd", part, part.array[:, :, ::-1])
    save_image(tmp_path / "frame.png", image, image.array[image.shape[0] // 2 :])
    end_fire = ultrasound_phantom(3, spacing=0.7, typical=True, end_fire=True)
    for view in ("transverse", "sagittal"):
        save_image(tmp_path / f"{view}.nrrd", extract_still(*end_fire, view)[0])
    for contrast, channel in zip("12", brain, strict=False):
        save_image(tmp_path / f"t{contrast}.nii.gz", channel)
        save_image(tmp_path / f"bids/sub-01/anat/sub-01_T{contrast}w.nii.gz", channel)
    (tmp_path / "boxes.csv").write_text("case,r0,a0,s0,r1,a1,s1\na,-25,-20,-22,25,20,22\nb,-25,-20,-22,25,20,22\n")
    (tmp_path / "psa.csv").write_text("case,psa\na,6.2\n")
    (tmp_path / "cases.csv").write_text("case,t1,t2\nfirst,t1.nii.gz,t2.nii.gz\n")


def run_line(spaem, line):
    """Run one line of a shell example, and return what it prints."""
    program, *arguments = words = shlex.split(line, comments=True)
    if manual.NOT_RUN.match(line):
        named = [word for word in words if word.startswith(("Testing/", ".ci/"))]
        assert all((manual.ROOT / path).exists() for path in named), line
        return ""
    assert program == "spaem", f"no test runs this: {line}"
    status, printed, errors = spaem.run(*arguments, *REDUCED_SIZE_OPTIONS.get(arguments[0], []))
    assert (status, bool(printed)) == (0, True), (line, errors)
    assert "-o" not in arguments or Path(arguments[arguments.index("-o") + 1]).exists()
    return printed.replace("\\", "/")


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.find_code_blocks(page)])
@pytest.mark.usefixtures("short_training")
def test_the_examples_run_in_order(spaem, page, tmp_path, monkeypatch, request):
    """A `text` block straight after a shell example is what that prints."""
    monkeypatch.chdir(tmp_path)
    if not page.startswith(SELF_CONTAINED_PAGES):
        request.getfixturevalue("example_files")
    names, printed = {}, ""
    for language, code in manual.find_code_blocks(page):
        assert language in ("sh", "python", "text", "json"), code
        if language == "python" and not manual.needs_slicer(code):
            exec(compile(code, page, "exec"), names)
        elif language == "text" and printed:
            assert code in printed
        lines = code.replace("\\\n", "").splitlines() if language == "sh" else []
        printed = "".join(run_line(spaem, line) for line in lines if line.partition("#")[0].strip())


@pytest.mark.parametrize("page", manual.PAGES)
def test_no_example_hides_from_the_tests_in_an_indented_block(page):
    assert not re.findall(r"(?m)^ {4,}(?:spaem|python3?|pip|import|from spaem)\b.*", manual.read_prose(page))


def find_links(page):
    """Yield the path and the anchor, or "", of each relative link and picture."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"(?m)^    .*", "", manual.read_prose(page))):
        name, _, heading = target.partition("#")
        yield (manual.PAGES[page].parent / (name or page)).resolve(), heading


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_pictures_and_paths_resolve(page):
    def find_anchors(path):
        headings = re.findall(r"(?m)^#+ (.+)", manual.read_prose(path.name))
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    named = re.findall(r"`((?:Testing|SpAEMSegment|SpAEMPrior|docs|\.ci)/[\w./-]+)`", manual.read_prose(page))
    found = [*find_links(page), *((manual.ROOT / name, "") for name in named)]
    assert [
        (path, part) for path, part in found if not path.exists() or (part and part not in find_anchors(path))
    ] == []


def test_every_page_and_picture_is_linked_to():
    linked = {path for page in manual.PAGES for path, _ in find_links(page) if path.name != page}
    assert {*manual.ROOT.glob("docs/*.md"), *manual.ROOT.glob("docs/images/*")} - linked == set()


@pytest.mark.parametrize("command", ["segment", "tissue", "prior", "validate", "compare"])
def test_each_section_names_only_options_that_its_command_has(spaem, capsys, command):
    section = manual.read_page("command-line.md").partition(f"\n## {command}\n")[2].partition("\n## ")[0]
    with pytest.raises(SystemExit):
        spaem.run(command, "--help")
    available_options = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out))
    named = set(re.findall(r"`(--[a-z][a-z-]+)`", section))
    assert named
    assert named <= available_options
