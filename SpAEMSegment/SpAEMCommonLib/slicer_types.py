"""Protocols for the MRML, VTK and Qt objects that the modules exchange.

Slicer ships no type stubs. Each protocol declares the members that SpAEM relies on most, so that mypy checks their
arguments and results; `__getattr__` admits the remaining members of the wrapped C++ class. The first line of each
docstring names that class. This module imports neither `slicer` nor `qt`, so every layer can use it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol


class WrappedObject(Protocol):
    """A C++ object that VTK or PythonQt wraps."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class VtkObject(WrappedObject, Protocol):
    """vtkObject."""

    def IsA(self, className: str, /) -> bool: ...
    def GetMTime(self) -> int: ...
    def Modified(self) -> None: ...


class ImageData(VtkObject, Protocol):
    """vtkImageData."""

    def GetDimensions(self) -> tuple[int, int, int]: ...
    def GetExtent(self) -> tuple[int, int, int, int, int, int]: ...


class Segment(VtkObject, Protocol):
    """vtkSegment."""

    def GetLabelValue(self) -> int: ...
    def SetName(self, name: str, /) -> None: ...


class Node(VtkObject, Protocol):
    """vtkMRMLNode."""

    def GetID(self) -> str: ...
    def GetName(self) -> str: ...
    def SetName(self, name: str, /) -> None: ...
    def GetAttribute(self, name: str, /) -> str | None: ...
    def SetAttribute(self, name: str, value: str | None, /) -> None: ...
    def SetNodeReferenceID(self, role: str, nodeId: str | None, /) -> object: ...


class ParameterNode(Node, Protocol):
    """vtkMRMLScriptedModuleNode."""

    def GetParameter(self, name: str, /) -> str: ...
    def SetParameter(self, name: str, value: str, /) -> None: ...


class DisplayableNode(Node, Protocol):
    """vtkMRMLDisplayableNode."""

    def CreateDefaultDisplayNodes(self) -> None: ...
    def GetDisplayVisibility(self) -> int: ...
    def SetDisplayVisibility(self, visible: int, /) -> None: ...
    def GetTransformNodeID(self) -> str | None: ...


class VolumeNode(DisplayableNode, Protocol):
    """vtkMRMLVolumeNode."""

    def GetSpacing(self) -> tuple[float, float, float]: ...


class SegmentationNode(DisplayableNode, Protocol):
    """vtkMRMLSegmentationNode."""

    def GetReferenceImageGeometryReferenceRole(self) -> str: ...


class MarkupsNode(DisplayableNode, Protocol):
    """vtkMRMLMarkupsNode."""

    def GetNumberOfControlPoints(self) -> int: ...
    def RemoveAllControlPoints(self) -> None: ...


class RoiNode(MarkupsNode, Protocol):
    """vtkMRMLMarkupsROINode."""

    def GetSize(self) -> tuple[float, float, float]: ...


class SequenceNode(Node, Protocol):
    """vtkMRMLSequenceNode."""

    def GetNumberOfDataNodes(self) -> int: ...


class TableNode(Node, Protocol):
    """vtkMRMLTableNode."""

    def GetNumberOfRows(self) -> int: ...
    def GetCellText(self, row: int, column: int, /) -> str: ...


class ChartNode(Node, Protocol):
    """vtkMRMLPlotChartNode."""

    def SetTitle(self, title: str, /) -> None: ...


class SliceNode(Node, Protocol):
    """vtkMRMLSliceNode."""

    def GetSliceOffset(self) -> float: ...


class SliceCompositeNode(Node, Protocol):
    """vtkMRMLSliceCompositeNode."""

    def GetBackgroundVolumeID(self) -> str | None: ...


class QtObject(WrappedObject, Protocol):
    """QObject. PythonQt exposes Qt properties as attributes."""

    def connect(self, signal: str, slot: Callable[..., object], /) -> bool: ...
    def inherits(self, className: str, /) -> bool: ...

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


class Widget(QtObject, Protocol):
    """QWidget."""

    enabled: bool
    visible: bool
    toolTip: str


class Label(Widget, Protocol):
    """QLabel."""

    text: str


class Button(Widget, Protocol):
    """QAbstractButton."""

    def click(self) -> None: ...


class ValueWidget(Widget, Protocol):
    """ctkSliderWidget, or a spin box or progress bar: a widget with a numeric `value`."""

    value: float


class NodeSelector(Widget, Protocol):
    """qMRMLNodeComboBox."""

    def setCurrentNode(self, node: Node | None, /) -> None: ...


class Layout(QtObject, Protocol):
    """QLayout."""


class QtEvent(WrappedObject, Protocol):
    """QEvent."""

    def ignore(self) -> None: ...


class FormWidgets(WrappedObject, Protocol):
    """The result of `slicer.util.childWidgetVariables`: the widgets of a Designer form, as attributes."""
