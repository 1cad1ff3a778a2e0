"""The CTK and qMRML widgets that the panels use, with only the members that they use."""

import slicer
import vtk
from PySide6 import QtCore, QtUiTools, QtWidgets

from host.pythonqt import StandIn


def create_stored_property(value_type, default, callback_name=None):
    """Return a Qt property that stores its value, and calls the method named `callback_name` when it is set."""
    key = object()

    def write(self, value):
        self.__dict__.setdefault("values", {})[key] = value
        if callback_name:
            getattr(self, callback_name)()

    return QtCore.Property(value_type, lambda self: self.__dict__.get("values", {}).get(key, default), write)


def create_forwarded_property(value_type, child, name):
    """Return a Qt property that forwards to the property `name` of the widget in the attribute `child`."""
    return QtCore.Property(
        value_type,
        lambda self: getattr(self, child).property(name),
        lambda self, value: getattr(self, child).setProperty(name, value),
    )


def add_horizontal_layout(parent, *children):
    layout = QtWidgets.QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for child in children:
        layout.addWidget(child)


class ctkCollapsibleButton(StandIn, QtWidgets.QWidget):
    SIGNALS = ("contentsCollapsed(bool)",)
    text = create_stored_property(str, "")
    collapsedHeight = create_stored_property(int, 14)
    collapsed = create_stored_property(bool, False, "update_height")

    def update_height(self):
        self.setMaximumHeight(0 if self.collapsed else 2**24 - 1)
        self.invoke_slots("contentsCollapsed(bool)", self.collapsed)


class ctkSliderWidget(StandIn, QtWidgets.QWidget):
    METHODS = ("setValue",)
    SIGNALS = ("valueChanged(double)",)
    value, minimum, maximum, singleStep = (
        create_forwarded_property(float, "spin", name) for name in ("value", "minimum", "maximum", "singleStep")
    )
    decimals = create_forwarded_property(int, "spin", "decimals")
    pageStep = create_stored_property(float, 10.0)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.spin = QtWidgets.QDoubleSpinBox()
        add_horizontal_layout(self, self.spin)
        self.spin.valueChanged.connect(lambda value: self.invoke_slots("valueChanged(double)", value))

    def setValue(self, value):
        self.spin.setValue(value)


class ctkPathLineEdit(StandIn, QtWidgets.QWidget):
    METHODS = ("setCurrentPath",)
    SIGNALS = ("currentPathChanged(QString)",)
    Dirs, Files = 1, 2
    currentPath = create_forwarded_property(str, "edit", "text")
    filters = create_stored_property(int, 0)
    nameFilters = create_stored_property("QStringList", ())
    showHistoryButton = create_stored_property(bool, True)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.edit = QtWidgets.QLineEdit()
        add_horizontal_layout(self, self.edit)
        self.edit.textChanged.connect(lambda text: self.invoke_slots("currentPathChanged(QString)", text))

    def setCurrentPath(self, path):
        self.edit.setText(path)


class qMRMLWidget(StandIn, QtWidgets.QWidget):
    """It does not pass its scene to its children, so the panels set the scene of each selector."""

    METHODS = ("setMRMLScene", "mrmlScene")
    scene = None

    def setMRMLScene(self, scene):
        self.scene = scene

    def mrmlScene(self):
        return self.scene


class qMRMLNodeComboBox(StandIn, QtWidgets.QWidget):
    """As in Slicer, it selects the first node added unless None is allowed, and the neighbour of a removed node."""

    METHODS = ("setMRMLScene", "currentNode", "setCurrentNode", "addAttribute", "nodeCount", "nodeFromIndex")
    SIGNALS = ("currentNodeChanged(vtkMRMLNode*)", "nodeActivated(vtkMRMLNode*)")
    nodeTypes = create_stored_property("QStringList", (), "update_items")
    hideChildNodeTypes = create_stored_property("QStringList", (), "update_items")
    noneEnabled = create_stored_property(bool, False, "update_items")
    noneDisplay = create_stored_property(str, "None", "update_items")
    addEnabled, removeEnabled = create_stored_property(bool, True), create_stored_property(bool, True)
    renameEnabled = create_stored_property(bool, False)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.box, self.scene, self.attributes, self.nodes, self.current = QtWidgets.QComboBox(), None, {}, [], None
        add_horizontal_layout(self, self.box)
        self.box.activated.connect(lambda row: self.setCurrentNode(self.nodes[row]))
        self.setEnabled(False)

    def setMRMLScene(self, scene):
        self.scene = scene
        self.setEnabled(True)

        @vtk.calldata_type(vtk.VTK_OBJECT)
        def on_node_removed(caller, event, node):
            self.update_items(node)

        scene.AddObserver(scene.NodeAboutToBeRemovedEvent, on_node_removed)
        for event in (scene.NodeAddedEvent, scene.EndBatchProcessEvent):
            scene.AddObserver(event, lambda *_: self.update_items())
        self.update_items()

    def addAttribute(self, node_type, name, value=None):
        self.attributes[node_type] = name, value
        self.update_items()

    def is_node_accepted(self, node):
        if node.GetHideFromEditors() or any(map(node.IsA, self.hideChildNodeTypes)):
            return False
        for node_type in filter(node.IsA, self.nodeTypes):
            name, value = self.attributes.get(node_type, (None, None))
            return name is None or (node.GetAttribute(name) is not None and value in (None, node.GetAttribute(name)))
        return False

    def update_items(self, removed_node=None):
        if not self.scene or self.scene.IsBatchProcessing():
            return
        row = self.nodes.index(self.current) if self.current in self.nodes else 0
        accepted_nodes = [
            node for node in self.scene.GetNodes() if node is not removed_node and self.is_node_accepted(node)
        ]
        is_none_selected = self.current is None and any(node and node.GetScene() for node in self.nodes)
        self.nodes = [None] * self.noneEnabled + accepted_nodes
        self.box.clear()
        self.box.addItems([node.GetName() if node else self.noneDisplay for node in self.nodes])
        neighbour = self.nodes[min(row, len(self.nodes) - 1)] if self.nodes and not is_none_selected else None
        self.setCurrentNode(self.current if self.current in self.nodes else neighbour)

    def nodeCount(self):
        return len(self.nodes) - self.noneEnabled

    def nodeFromIndex(self, index):
        return self.nodes[index + self.noneEnabled]

    def currentNode(self):
        return self.current

    def setCurrentNode(self, node):
        if node is not None and not isinstance(node, slicer.vtkMRMLNode):
            raise TypeError(f"{node!r} is not a node")
        if node and node not in self.nodes and self.scene and node.GetScene() and self.is_node_accepted(node):
            self.update_items()  # It has gained the attribute since it was added.
        before, self.current = self.current, node if node in self.nodes else None
        self.box.setCurrentIndex(self.nodes.index(self.current) if self.current in self.nodes else -1)
        if self.current is not before:
            self.invoke_slots("currentNodeChanged(vtkMRMLNode*)", self.current)


CTK_CLASSES = (ctkCollapsibleButton, ctkPathLineEdit, ctkSliderWidget)
MRML_CLASSES = (qMRMLNodeComboBox, qMRMLWidget)


class QUiLoader(QtUiTools.QUiLoader):
    def createWidget(self, class_name, parent=None, name=""):
        for cls in (*CTK_CLASSES, *MRML_CLASSES):
            if cls.__name__ == class_name:
                widget = cls(parent)
                widget.setObjectName(name)
                return widget
        if class_name not in self.availableWidgets():
            raise TypeError(f"the host has no {class_name}")
        return super().createWidget(class_name, parent, name)

    def load(self, file):
        top = super().load(file)
        for widget in (top, *top.findChildren(QtWidgets.QWidget)):
            # Qt silently stores an unknown property as a dynamic property.
            if unknown := [name for name in widget.dynamicPropertyNames() if not name.startsWith(b"_")]:
                raise AttributeError(f"{widget.objectName()} has no property {unknown}")
        return top
