"""The names under which SpAEM Segment stores data in a scene. They are part of the scene format: never change a value.

`parameters.py` has the keys of the parameter nodes, and `scene_records.py` the JSON schemas of the attributes.
"""

SCAN_PARAMETERS_MODULE_NAME = "SpAEMSegment.Scan"
"""The name and the ModuleName attribute of the parameter node of one scan."""

RESULT_ATTRIBUTE = "SpAEM.Result"
"""On a result's segmentation node: a `ResultRecord`."""
EDITS_ATTRIBUTE = "SpAEM.Edits"
"""On a result's segmentation node: an `EditRecord`."""
PAIR_ATTRIBUTE = "SpAEM.Pair"
"""On the volume of a pair of stills: its `PairMethod`, and each still's DICOM source. It names no patient."""
BOX_DEPTH_ATTRIBUTE = "SpAEM.MadeUpDepth"
"""On an ROI node: "null" while it is drawn, then [axis, start, stop] for as long as its depth is a placeholder."""
HIDDEN_FOR_PREVIEW_ATTRIBUTE = "SpAEM.HiddenForPreview"
"""On a result's display node, while the slice preview replaces it."""
OVERWRITE_MODE_ATTRIBUTE = "SpAEM.OverwriteMode"
"""On a Segment Editor node: the user's overwrite mode, while SpAEM allows segments to overlap."""

TABLE_ROLE = "SpAEM.Table"
COMPARISON_ROLE = "SpAEM.Comparison"
MODEL_ROLE = "SpAEM.Model"
LINE_ROLES = {name: f"SpAEM.Line.{name}" for name in ("width", "height", "length")}
"""The node references of a result's segmentation node."""
PLOT_ROLE = "SpAEM.DicePlot"
FUSION_ROLES = {name: f"SpAEM.Fusion.{name}" for name in ("scan", "outline", "fixed", "moving", "transform")}
"""The node references of a scan's parameter node."""
BATCH_TABLE_ROLE = "BatchTable"
"""A node reference of the module's parameter node."""

CLASS_SEGMENT_PREFIX = "SpAEM_"
"""With a label value, the ID of a segment that is one of a result's classes. All others are other structures."""
URETHRA_SEGMENT_ID = "SpAEM.Urethra"
TARGET_SEGMENT_ID = "SpAEM.Target"
PROVENANCE_TAG = "SpAEM"
GENERATED_TAG = "SpAEM.Generated"
"""On a generated structure's segment: the checksums of its inputs and of its mask, separated by a space."""
