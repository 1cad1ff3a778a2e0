import json
import xml.etree.ElementTree as ET

from commands.support import save_image
from spaem.experiments import format_summary
from spaem.phantoms.ultrasound import ultrasound_phantom


def test_cases_in_a_directory_give_every_plot_and_its_numbers(spaem, tmp_path, monkeypatch):
    summaries = []

    def record_summary(results):
        summaries.append(format_summary(results))
        return summaries[-1]

    monkeypatch.setattr("spaem.cli.experiments.format_summary", record_summary)
    for seed in range(2):
        for directory, image in zip(
            ("images", "labels"), ultrasound_phantom(seed, spacing=1.5, typical=True), strict=True
        ):
            save_image(tmp_path / directory / f"patient{seed}.nrrd", image)
    output_path = tmp_path / "out"
    results = spaem(
        "experiments", tmp_path / "labels", "--images", tmp_path / "images", "--trials", 3, "-o", output_path
    )
    assert json.loads((output_path / "results.json").read_text()) == results
    assert results["figure2"]["dice"]["paper"] > 1.3 * results["figure2"]["dice"]["em"]
    assert f"{results['figure2']['dice']['paper']:.3f}" in summaries[0]
    plots = sorted(output_path.glob("*.svg"))
    assert [path.name[6] for path in plots] == list("245566")
    for path in plots:
        assert len(ET.parse(path).findall("{*}circle") + ET.parse(path).findall("{*}rect[@x]")) >= 4
    assert not any(b"patient" in path.read_bytes() for path in output_path.iterdir())


def test_labels_and_scans_are_needed_together(spaem, sweep, tmp_path):
    for value, name in enumerate("ab", 1):
        save_image(tmp_path / "labels" / f"{name}.nrrd", sweep[1].with_array(sweep[1].array * value))
    assert "3D scan" in spaem.refuses("experiments", tmp_path / "labels", "-o", tmp_path / "out")
    assert "labels too" in spaem.refuses("experiments", "--images", tmp_path / "labels", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
