"""`slicer.ScriptedLoadableModule`, and the application's side of a scripted module."""

import importlib
import sys
import unittest
from pathlib import Path

import slicer
from PySide6 import QtCore, QtWidgets

from host.pythonqt import StandIn, wrap


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent, self.moduleName = parent, type(self).__name__

    def resourcePath(self, name):
        return str(Path(self.parent.path).parent / "Resources" / name)


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        super().__init__()
        self.moduleName = type(self).__name__.removesuffix("Widget")
        self.parent, self.layout = parent, parent.layout()

    def resourcePath(self, name):
        return str(Path(slicer.util.modulePath(self.moduleName)).parent / "Resources" / name)

    def setup(self):
        pass

    def cleanup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self, parent=None):
        super().__init__()
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if not node:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node.SetName(self.moduleName)
            node = slicer.mrmlScene.AddNode(node)
        if node.GetAttribute("ModuleName") != self.moduleName:
            node.SetAttribute("ModuleName", self.moduleName)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message):
        slicer.app.processEvents()


class qSlicerScriptedLoadableModuleWidget(StandIn, QtWidgets.QWidget):
    METHODS = ("self", "reload")
    isEntered = QtCore.Property(bool, lambda self: self.entered)

    def __init__(self, name):
        super().__init__()
        self.module_name, self.entered = name, False
        QtWidgets.QVBoxLayout(self)
        self.reload()

    def self(self):
        return self.panel

    def reload(self):
        self.panel = getattr(sys.modules[self.module_name], f"{self.module_name}Widget")(wrap(self))
        setattr(slicer.modules, f"{self.module_name}Widget", self.panel)
        self.panel.setup()


class qSlicerScriptedLoadableModule:
    __slots__ = (
        *("name", "path", "title", "categories", "dependencies", "contributors", "helpText", "acknowledgementText"),
        *("_instance", "_widget"),
    )

    def __init__(self, path):
        self.name, self.path, self._widget = path.stem, str(path), None
        self._instance = getattr(importlib.import_module(self.name), self.name)(self)

    def widgetRepresentation(self):
        self._widget = self._widget or qSlicerScriptedLoadableModuleWidget(self.name)
        return wrap(self._widget)
