"""The two panes of a split screen, whether or not its file declares them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spaem.core.image import Image
from spaem.files.dicom import DicomSource
from spaem.preprocessing.split_screen import separate_panes


def find_screen_panes(frame: Image, read_pane: Callable[[int], Image]) -> list[Image]:
    """Return the two panes of `frame` in reading order, each alone on the frame's grid, or [] if it has not two.

    `frame` is a still as it was read. If it is one of two declared DICOM regions, `read_pane(index)` must return the
    other one.
    """
    source = frame.source if isinstance(frame.source, DicomSource) else None
    if not frame.is_2d or (source and source.pane_count > 2):
        return []
    if source and source.pane_count == 2:
        panes = [frame if index == source.pane_index else read_pane(index) for index in range(2)]
    else:
        # Some scanners declare one region for two panes of the same scale, and a screenshot declares none.
        panes = separate_panes(frame)
        if source:
            panes = [
                replace(pane, source=replace(source, pane_index=index, pane_count=2))
                for index, pane in enumerate(panes)
            ]
    return panes if len(panes) == 2 and all(np.ptp(pane.array) for pane in panes) else []
