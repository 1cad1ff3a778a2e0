"""The entries of the case list: where each case's outline and scan are, and how they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import CaseFiles, read_case
from spaem.files.cases import create_validated_case, match_images_by_name
from spaem.files.labels import Segment, flatten_segments, select_labels
from spaem.files.names import has_label_name
from spaem.prior import Case
from SpAEMCommonLib import calibration, nodes, priors, segments, source_files, visibility
from SpAEMCommonLib.slicer_types import Node, SegmentationNode, VolumeNode

type LoadedCase = tuple[Case, dict[int, str]]
"""A case, and its label names by value."""


@dataclass(frozen=True)
class CaseEntry:
    """`labels` and `image` are either both paths or both nodes. `problem` is an error known before reading."""

    name: str
    labels: Any
    image: Any = None
    problem: str = ""
    isChecked: bool = True

    @property
    def isOnDisk(self) -> bool:
        return isinstance(self.labels, Path)

    @property
    def nodes(self) -> list[Node]:
        return [] if self.isOnDisk else [node for node in (self.labels, self.image) if node]

    @property
    def key(self) -> tuple:
        """A hashable identifier that holds no reference to a node."""
        return (self.labels, self.image) if self.isOnDisk else tuple(node.GetID() for node in self.nodes)

    def getChangeKey(self) -> tuple:
        """Return a value that changes whenever the content of the case's files or nodes changes."""
        return tuple(
            map(_getFileChangeKey, filter(None, self.key)) if self.isOnDisk else map(_getNodeChangeKey, self.nodes)
        )

    def createReader(self, segmentNames: Sequence[str], spacing: Sequence[float] | None) -> Callable[[], LoadedCase]:
        """Copy the case's nodes, and return a function that reads the case on any thread.

        This method and the returned function may both raise `InputError`. `spacing` is in mm along i, j and k.
        """
        if self.problem:
            raise InputError(self.problem)
        if self.isOnDisk:
            return lambda: read_case(CaseFiles(self.name, self.labels, self.image), segmentNames, spacing)
        readLabels = _createLabelReader(self.labels, segmentNames)
        readImage = calibration.createScanReader(self.image) if self.image else lambda: None

        def readCase() -> LoadedCase:
            labels, names = readLabels()
            return create_validated_case(self.name, labels, readImage()), names

        return readCase


def findSceneEntries() -> list[CaseEntry]:
    """Return an entry per outline in the scene, with the scan that it references or else the one whose name matches."""
    volumes = [
        volume
        for volume in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
        if not (volume.GetHideFromEditors() or volume.GetNodeReference(priors.PRIOR_ATTRIBUTE))
    ]
    scalarVolumes = [volume for volume in volumes if not volume.IsA("vtkMRMLLabelMapVolumeNode")]
    # Slicer loads a mask as a scalar volume by default.
    masks = [volume for volume in scalarVolumes if has_label_name(_makeNamePath(volume))]
    scans = [volume for volume in scalarVolumes if volume not in masks]
    outlines = slicer.util.getNodesByClass("vtkMRMLSegmentationNode") + [
        node for node in volumes if node not in scalarVolumes
    ]
    sources = {node: getSourceVolume(node) for node in outlines if not node.GetHideFromEditors()}
    outlines = [*sources, *(volume for volume in masks if volume not in sources.values())]
    # File names take priority: if two files are both named case1, Slicer names the second node case1_1.
    matchesByFile, matchesByName = (
        _matchScans(outlines, scans, makePath) for makePath in (_makeFilePath, _makeNamePath)
    )

    def createEntry(node: Node) -> CaseEntry:
        matches: list[Node] = [source] if (source := sources.get(node)) else matchesByFile[node] or matchesByName[node]
        matches = [
            scan for scan in matches if _getDirectory(node) and _getDirectory(scan) == _getDirectory(node)
        ] or matches
        if len(matches) > 1:
            names = ", ".join(scan.GetName() for scan in matches)
            return CaseEntry(node.GetName(), node, problem=_("several scans match it: {names}").format(names=names))
        return CaseEntry(node.GetName(), node, matches[0] if matches else None)

    return [createEntry(node) for node in outlines]


def getSourceVolume(outline: Node) -> VolumeNode | None:
    """Return the scan on which a segmentation was drawn, or None if the scene does not record it."""
    if not outline.IsA("vtkMRMLSegmentationNode"):
        return None
    source = outline.GetNodeReference(outline.GetReferenceImageGeometryReferenceRole())
    return None if not source or source.IsA("vtkMRMLLabelMapVolumeNode") else source


def showOnlyOutline(entries: Sequence[CaseEntry], outline: Node | None) -> None:
    """Hide every listed segmentation except `outline`, since other patients' outlines would overlap it."""
    visibility.showOnlyResultsOf(next((entry.image for entry in entries if entry.labels is outline), None))
    for entry in entries:
        if entry.nodes and entry.labels.IsA("vtkMRMLSegmentationNode"):
            entry.labels.CreateDefaultDisplayNodes()
            entry.labels.SetDisplayVisibility(entry.labels is outline)


def _matchScans(outlines: list[Node], scans: list[Node], makePath: Callable[[Node], Path]) -> dict[Node, list[Node]]:
    scansByPath = {makePath(scan): scan for scan in scans}
    matches = match_images_by_name(map(makePath, outlines), scansByPath)
    return {node: [scansByPath[match] for match in matches[makePath(node)]] for node in outlines}


def _makeNamePath(node: Node) -> Path:
    # The node ID is the directory, because node names need not be unique.
    return Path(node.GetID(), f"_{node.GetName().replace('/', ' ')}")


def _makeFilePath(node: Node) -> Path:
    files = source_files.getStorageFiles(node)
    return Path(node.GetID(), Path(files[0]).name) if files else _makeNamePath(node)


def _getDirectory(node: Node) -> Path | None:
    return next((Path(file).parent for file in source_files.getStorageFiles(node)), None)


def _createLabelReader(node: Node, segmentNames: Sequence[str]) -> Callable[[], tuple[Image, dict[int, str]]]:
    if node.IsA("vtkMRMLVolumeNode"):
        readImage = calibration.createScanReader(cast(VolumeNode, node))
        return lambda: (select_labels(readImage(), segmentNames), {})
    node = cast(SegmentationNode, node)
    names = segments.getSegmentNames(node)
    grid, masks = segments.getSegmentMasks(node, list(names))
    segmentMasks = list(map(Segment, names.values(), segments.getSegmentValues(node).values(), masks))
    return lambda: flatten_segments(grid, segmentMasks, segmentNames)


def _getFileChangeKey(path: Path) -> tuple | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _getNodeChangeKey(node: Node) -> tuple:
    if node.IsA("vtkMRMLVolumeNode"):
        return nodes.getChangeKey(node), calibration.getCalibration(cast(VolumeNode, node))
    return nodes.getChangeKey(node), segments.getSegmentNames(cast(SegmentationNode, node))
