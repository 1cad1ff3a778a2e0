"""The prior that the user last chose for each method, stored beside Slicer's settings file for later sessions."""

from pathlib import Path

import qt

from spaem.files import write_bytes
from SpAEMCommonLib import priors
from SpAEMCommonLib.slicer_types import Node


def saveSitePrior(method: str, node: Node | None) -> None:
    """None restores the built-in prior. A plain volume is in one patient's coordinates, so it is not stored."""
    if not node:
        qt.QSettings().remove(_getSettingKey(method))
        _getPath(method).unlink(missing_ok=True)
    elif content := priors.getPriorBytes(node):
        write_bytes(_getPath(method), content)
        qt.QSettings().setValue(_getSettingKey(method), node.GetName())


def loadSitePrior(method: str) -> Node | None:
    """Add the stored prior, if there is one, to the scene."""
    name = qt.QSettings().value(_getSettingKey(method))
    return priors.addPriorBytes(_getPath(method).read_bytes(), str(name)) if name else None


def _getSettingKey(method: str) -> str:
    return f"SpAEM/Prior/{method}"


def _getPath(method: str) -> Path:
    return Path(qt.QSettings().fileName()).with_suffix(f".spaem-{method}.npz")
