import shlex
from pathlib import Path

import numpy as np

from commands.support import read_voxels
from spaem.pictures import get_class_colour


def test_demo_scores_well_and_its_next_steps_repeat_its_volumes(spaem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, stdout, _ = spaem.run("demo", "-o", "my demo")
    assert status == 0
    rows = {row[0]: row[1:] for row in (line.rsplit(maxsplit=3) for line in stdout.splitlines()) if row}
    for name in ("Prostate", "Grey matter", "White matter"):
        dice, volume, truth = map(float, rows[name])
        assert dice > 0.88
        assert abs(volume / truth - 1) < 0.15

    frame = read_voxels(Path("my demo/demo.png"))
    assert frame.shape == (800, 1200, 3)
    assert np.count_nonzero((frame[:400] == get_class_colour(0)).all(axis=2)) > 1000

    commands = [shlex.split(line)[1:] for line in stdout.splitlines() if line.startswith("  spaem ")]
    assert [command[0] for command in commands] == ["segment", "tissue"]
    for command in commands:
        for structure in spaem(*command)["structures"]:
            assert f"{structure['volume_ml']:.1f}" == rows[structure["name"]][1]


def test_directory_that_cannot_be_made_is_refused(spaem, tmp_path):
    (tmp_path / "taken").write_text("notes")
    assert "taken" in spaem.refuses("demo", "-o", tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "notes"
