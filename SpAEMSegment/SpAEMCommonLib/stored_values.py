"""Descriptors for parameters that are stored in a parameter node, and therefore in the scene."""

import json
from typing import Any, Protocol, override

import slicer
import vtk
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from SpAEMCommonLib.slicer_types import Node, ParameterNode

SCENE_FORMAT_VERSION = 1
VALUE_CHANGED_EVENT = vtk.vtkCommand.UserEvent + 101
"""Invoked on the module's parameter node after a value changes. Its call data is the attribute's name, as a string."""


class ParameterOwner(Protocol):
    """The class that declares stored values. `shared` selects the module's node instead of the current scan's."""

    def findNode(self, shared: bool) -> ParameterNode | None:
        """Return the node if it exists. This must not change the scene."""

    def requireNode(self, shared: bool) -> ParameterNode:
        """Return the node, which is added to the scene if necessary."""


def findModuleNode(moduleName: str) -> ParameterNode | None:
    """Return the node of `ScriptedLoadableModuleLogic.getParameterNode`, without creating it."""
    return slicer.mrmlScene.GetSingletonNode(moduleName, "vtkMRMLScriptedModuleNode")


def checkFormat(version: int, name: str = "") -> None:
    """Raise `InputError` if the scene format `version` of the object called `name` is newer than this release's."""
    if version > SCENE_FORMAT_VERSION:
        raise InputError(
            _("{name} was saved by a newer SpAEM: update the extension").format(name=name or _("This scene"))
        )


class StoredValue[T]:
    """A parameter that is stored as JSON under `key`. Reading it never changes the scene.

    `{method}` in `key` is replaced with the owner's `method` attribute, which gives each method its own value.
    """

    def __init__(self: "StoredValue[Any]", key: str, default: object = None, shared: bool = False) -> None:
        self.key, self.shared = key, shared
        self.default: Any = default

    def __set_name__(self, ownerClass: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: ParameterOwner, ownerClass: type | None = None) -> T:
        node = owner.findNode(self.shared)
        return self._read(node, self._formatKey(owner)) if node else self.default

    def __set__(self, owner: ParameterOwner, value: T) -> None:
        if value == self.__get__(owner):
            return
        moduleNode = owner.requireNode(True)
        with slicer.util.NodeModify(moduleNode):
            node = owner.requireNode(self.shared)
            node.SetParameter("Format", str(SCENE_FORMAT_VERSION))
            self._write(node, self._formatKey(owner), value)
            moduleNode.Modified()
        moduleNode.InvokeEvent(VALUE_CHANGED_EVENT, self.name)

    def _formatKey(self, owner: ParameterOwner) -> str:
        return self.key.replace("{method}", "{0.method}").format(owner) if "{" in self.key else self.key

    def _read(self, node: ParameterNode, key: str) -> T:
        checkFormat(int(node.GetParameter("Format") or SCENE_FORMAT_VERSION))
        return json.loads(text) if (text := node.GetParameter(key)) else self.default

    def _write(self, node: ParameterNode, key: str, value: T) -> None:
        node.SetParameter(key, json.dumps(value))


class StoredReference[T: Node | None](StoredValue[T]):
    """A node, or None, that is stored as the node reference with the role `key`."""

    def __init__(self: "StoredReference[Any]", key: str, shared: bool = False) -> None:
        super().__init__(key, None, shared)

    @override
    def _read(self, node: ParameterNode, key: str) -> T:
        return node.GetNodeReference(key)

    @override
    def _write(self, node: ParameterNode, key: str, value: Node | None) -> None:
        node.SetNodeReferenceID(key, value.GetID() if value else None)


class StoredReferenceList(StoredValue[list[Node]]):
    """A list of nodes that is stored as the node references with the role `key`. Deleted nodes drop out of it."""

    @override
    def _read(self, node: ParameterNode, key: str) -> list[Node]:
        references = (node.GetNthNodeReference(key, index) for index in range(node.GetNumberOfNodeReferences(key)))
        return list(filter(None, references))

    @override
    def _write(self, node: ParameterNode, key: str, value: list[Node]) -> None:
        node.RemoveNodeReferenceIDs(key)
        for referenced in value:
            node.AddNodeReferenceID(key, referenced.GetID())
