"""A headless Slicer for tests.

The scene, nodes, logics, `slicer.util` and slice rendering are Slicer's own, from the `slicer-core` wheel. Only the
parts that need Qt are emulated, with PySide6 and at least as strictly as PythonQt.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULE_PATHS = [path for name in ("SpAEMSegment", "SpAEMPrior") if (path := ROOT / name / f"{name}.py").exists()]


def start():
    """Make `slicer`, `qt` and `ctk` importable and load the modules. Inside desktop Slicer this does nothing."""
    if "qt" in sys.modules:
        return
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from host import application

    application.start(MODULE_PATHS)
