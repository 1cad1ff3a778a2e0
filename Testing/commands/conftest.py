import json

import numpy as np
import pytest

from commands.support import make_rigid_transform
from spaem.cli import main
from spaem.core import worker
from spaem.core.image import Image
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom


class CommandRunner:
    """The real command, run in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        status = main([str(argument) for argument in arguments])
        return status, *self.capsys.readouterr()

    def __call__(self, *arguments, status=0):
        exit_status, stdout, stderr = self.run(*arguments, "--json")
        assert exit_status == status, stderr
        return json.loads(stdout)

    def refuses(self, *arguments):
        status, stdout, stderr = self.run(*arguments, "--quiet")
        assert (status, stdout, stderr.count("\n")) == (2, "", 1), stderr
        return stderr


@pytest.fixture
def spaem(capsys):
    return CommandRunner(capsys)


@pytest.fixture
def in_process_workers(monkeypatch):
    """Run each case in this process, which saves starting an interpreter for every batch."""

    def run_in_process(self, *arguments, progress=lambda fraction, step: None):
        return self._function(*arguments, progress)

    monkeypatch.setattr(worker.Worker, "run", run_in_process)


@pytest.fixture
def noise():
    """Random voxels on an oblique grid, in which any axis error is visible."""
    array = np.random.default_rng(1).integers(1, 250, (6, 30, 40), np.uint8)
    return Image.from_ijk(array, make_rigid_transform(1, 20) @ np.diag([-0.4, -0.3, 2, 1]))


@pytest.fixture(scope="session")
def sweep():
    """An ultrasound phantom as 8-bit voxels, and its gland."""
    image, labels = ultrasound_phantom(3, spacing=(0.7, 0.7, 2), typical=True)
    return image.with_array(image.array.astype(np.uint8)), labels


@pytest.fixture(scope="session")
def brain():
    """T1, T2 and the true labels of a small whole head."""
    channels, labels = brain_phantom(1, ("t1", "t2"), spacing=3)
    return *channels, labels
