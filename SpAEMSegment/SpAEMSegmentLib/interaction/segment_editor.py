"""Opens a segmentation in Slicer's Segment Editor."""

import slicer

from SpAEMCommonLib import segments
from SpAEMCommonLib.slicer_types import SegmentationNode, VolumeNode


def openSegmentEditor(
    segmentation: SegmentationNode, volume: VolumeNode, segmentId: str = "", effect: str = ""
) -> None:
    """Select `segmentId`, by default the first segment, and activate the effect with the name `effect`, if any."""
    editor = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    if not editor:
        editor = slicer.vtkMRMLSegmentEditorNode()
        editor.SetSingletonTag("SegmentEditor")
        editor = slicer.mrmlScene.AddNode(editor)
    editor.SetAndObserveSegmentationNode(segmentation)
    editor.SetAndObserveSourceVolumeNode(volume)
    slicer.util.selectModule("SegmentEditor")
    editor.SetSelectedSegmentID(segmentId or next(iter(segments.getSegmentNames(segmentation)), None))
    if effect:
        editor.SetActiveEffectName(effect)
