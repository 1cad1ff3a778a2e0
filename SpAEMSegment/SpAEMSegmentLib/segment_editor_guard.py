"""Makes Segment Editor allow overlap in a result that has other structures.

By default Segment Editor erases every other segment under the brush, so a lesion would be cut out of the gland. The
guard is installed at start-up, because a saved result can be edited without SpAEM Segment ever being opened.
"""

import slicer
import vtk

from SpAEMCommonLib.slicer_types import Node
from SpAEMSegmentLib.logic.scene_keys import CLASS_SEGMENT_PREFIX, OVERWRITE_MODE_ATTRIBUTE, RESULT_ATTRIBUTE

_EDITOR_CLASS = "vtkMRMLSegmentEditorNode"


def installGuard() -> None:
    slicer.mrmlScene.AddObserver(slicer.mrmlScene.NodeAddedEvent, _onNodeAdded)
    for editor in slicer.util.getNodesByClass(_EDITOR_CLASS):
        editor.AddObserver("ModifiedEvent", updateOverwriteMode)


@vtk.calldata_type(vtk.VTK_OBJECT)
def _onNodeAdded(_scene: object, _event: str, node: Node) -> None:
    if node.IsA(_EDITOR_CLASS):
        node.AddObserver("ModifiedEvent", updateOverwriteMode)


def updateOverwriteMode(editor: Node, _event: str = "") -> None:
    """Set `editor` to allow overlap while that is required, and restore the user's mode afterwards."""
    if not editor.GetScene() or editor.GetScene().IsBatchProcessing():
        return
    userMode = editor.GetAttribute(OVERWRITE_MODE_ATTRIBUTE)
    if _requiresOverlap(editor):
        if editor.GetOverwriteMode() != editor.OverwriteNone:
            with slicer.util.NodeModify(editor):
                editor.SetAttribute(OVERWRITE_MODE_ATTRIBUTE, str(editor.GetOverwriteMode()))
                editor.SetOverwriteMode(editor.OverwriteNone)
    elif userMode is not None:
        with slicer.util.NodeModify(editor):
            editor.RemoveAttribute(OVERWRITE_MODE_ATTRIBUTE)
            editor.SetOverwriteMode(int(userMode))


def _requiresOverlap(editor: Node) -> bool:
    node = editor.GetSegmentationNode()
    if not (node and node.GetAttribute(RESULT_ATTRIBUTE)):
        return False
    return any(not segmentId.startswith(CLASS_SEGMENT_PREFIX) for segmentId in node.GetSegmentation().GetSegmentIDs())
