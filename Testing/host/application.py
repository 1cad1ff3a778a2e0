"""`slicer.app`, `slicer.modules`, and the Python modules that the desktop application provides."""

import atexit
import os
import sys
import tempfile
from types import ModuleType, SimpleNamespace

import slicer
import vtk
from PySide6 import QtCore, QtGui, QtWidgets

from host import dicom, loop, scripted, views, widgets
from host.pythonqt import StandIn, get_wrapper_class, unwrap, wrap

LOGIC_NAMES = ("Data", "Volumes", "Segmentations", "Markups", "SubjectHierarchy", "Plots", "Sequences")
WARNING_LEVEL = 8


class ErrorLog(StandIn, QtCore.QObject):
    """Collects the warnings and errors of VTK and Qt."""

    METHODS = ("logEntryCount", "logEntryDescription")
    SIGNALS = ("entryAdded(ctkErrorLogLevel::LogLevel)",)

    def __init__(self):
        super().__init__()
        self.entries = []

        @vtk.calldata_type(vtk.VTK_STRING)
        def on_vtk_message(caller, event, text):
            self.add(text)

        self.window = vtk.vtkStringOutputWindow()
        vtk.vtkOutputWindow.SetInstance(self.window)
        for event in ("ErrorEvent", "WarningEvent"):
            self.window.AddObserver(event, on_vtk_message)
        QtCore.qInstallMessageHandler(lambda kind, context, text: self.add(text))
        atexit.register(QtCore.qInstallMessageHandler, None)
        atexit.register(self.window.RemoveAllObservers)

    def add(self, text):
        self.entries.append(text)
        self.invoke_slots(self.SIGNALS[0], WARNING_LEVEL)

    def logEntryCount(self):
        return len(self.entries)

    def logEntryDescription(self, row):
        return self.entries[row]


class MainWindow(StandIn, QtWidgets.QMainWindow):
    """The main window, which also acts as the module selector. Only scripted modules have a panel."""

    METHODS = ("moduleSelector", "selectModule")
    selectedModule = widgets.create_stored_property(str, "")

    def __init__(self):
        super().__init__()
        self.setObjectName("qSlicerMainWindow")

    def moduleSelector(self):
        return self

    def selectModule(self, name):
        if name == self.selectedModule:
            return
        for module, entered in ((self.selectedModule, False), (name, True)):
            if module_object := getattr(slicer.modules, module.lower(), None):
                representation = unwrap(module_object.widgetRepresentation())
                representation.entered = entered
                representation.panel.enter() if entered else representation.panel.exit()
        self.selectedModule = name


class Application(StandIn, QtCore.QObject):
    METHODS = ("processEvents", "applicationLogic", "layoutManager", "moduleManager", "errorLogModel", "clipboard")
    METHODS += ("topLevelWidgets", "pauseRender", "resumeRender")
    SIGNALS = ("startupCompleted()",)

    def __init__(self, logic):
        super().__init__()
        self.logic, self.log = logic, ErrorLog()
        self.window, self.layout = MainWindow(), views.LayoutManager(logic)
        self.processEvents = QtCore.QCoreApplication.processEvents
        self.clipboard = QtGui.QGuiApplication.clipboard

    def pauseRender(self):
        """The view is drawn only when a test looks at it."""

    resumeRender = pauseRender

    def applicationLogic(self):
        return self.logic

    def layoutManager(self):
        return self.layout

    def moduleManager(self):
        return SimpleNamespace(module=lambda name: getattr(slicer.modules, name.lower(), None))

    def errorLogModel(self):
        return self.log

    def topLevelWidgets(self):
        return [self.window]


class SampleDataLogic:
    @staticmethod
    def registerCustomSampleDataSource(
        *, category, sampleName, uris, fileNames, nodeNames, customDownloader, thumbnailFileName=None
    ):
        source = SimpleNamespace(
            sampleName=sampleName, customDownloader=customDownloader, thumbnailFileName=thumbnailFileName
        )
        vars(slicer.modules).setdefault("sampleDataSources", {}).setdefault(category, []).append(source)


def register_module(name, *classes, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({cls.__name__: cls for cls in classes}, **members)
    if name.startswith("slicer."):
        setattr(slicer, name.removeprefix("slicer."), module)
    return module


def get_qt_class(name):
    # QAction's members differ between Qt 5 and 6.
    for source in (loop, widgets, QtWidgets, QtCore, QtGui):
        if name.startswith("Q") and name != "QAction" and hasattr(source, name):
            return get_wrapper_class(getattr(source, name))
    raise AttributeError(f"module 'qt' has no attribute {name!r}")


def create_scene(directory):
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    scene.RegisterNodeClass(slicer.vtkMRMLColorLegendDisplayNode())
    cache, io_manager = slicer.vtkCacheManager(), slicer.vtkDataIOManager()
    cache.SetRemoteCacheDirectory(f"{directory}/cache")
    io_manager.SetCacheManager(cache)
    scene.SetCacheManager(cache)
    scene.SetDataIOManager(io_manager)
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    application = slicer.vtkSlicerApplicationLogic()
    application.SetMRMLScene(scene)
    application.SetTemporaryPath(directory)
    application.GetColorLogic().SetMRMLScene(scene)
    application.GetColorLogic().AddDefaultColorNodes()
    # The wheel lacks Slicer's colour files, so this has only the two ends of the real table.
    viridis = slicer.vtkMRMLColorTableNode()
    viridis.SetSingletonTag("FileViridis.txt")
    viridis.SetTypeToUser()
    viridis.SetNumberOfColors(256)
    for index in range(256):
        viridis.SetColor(index, *((0.99, 0.91, 0.14) if index > 127 else (0.27, 0, 0.33)), 1)
    viridis.SaveWithSceneOff()
    scene.AddNode(viridis)
    application.SetModuleLogic("Colors", application.GetColorLogic())
    slicer.modules = ModuleType("slicer.modules")
    for name in LOGIC_NAMES:
        logic = (getattr(slicer, f"vtkSlicer{name}Logic", None) or getattr(slicer, f"vtkSlicer{name}ModuleLogic"))()
        logic.SetMRMLApplicationLogic(application)
        logic.SetMRMLScene(scene)
        application.SetModuleLogic(name, logic)
        setattr(slicer.modules, name.lower(), SimpleNamespace(logic=lambda logic=logic: logic))
    layout = slicer.vtkMRMLLayoutNode()
    layout.SetSingletonTag("vtkMRMLLayoutNode")
    scene.AddNode(layout)
    single_slice_layouts = [f"OneUp{colour}Slice" for colour in ("Red", "Yellow", "Green")]
    for name in ("Initial", "FourUp", *single_slice_layouts, "FourUpPlot", "ConventionalPlot", "Default"):
        layout_id = getattr(layout, f"SlicerLayout{name}View")
        if not layout.IsLayoutDescription(layout_id):
            layout.AddLayoutDescription(layout_id, "<layout/>")
    return application


def start(module_paths):
    directory = tempfile.TemporaryDirectory(prefix="spaem-host-")
    atexit.register(directory.cleanup)
    if sys.platform == "linux":
        os.environ.setdefault("VTK_DEFAULT_OPENGL_WINDOW", "vtkEGLRenderWindow")
    QtWidgets.QApplication(["Slicer"]).setOrganizationName("Slicer")
    QtCore.QSettings.setDefaultFormat(QtCore.QSettings.IniFormat)
    QtCore.QSettings.setPath(QtCore.QSettings.IniFormat, QtCore.QSettings.UserScope, directory.name)

    register_module("qt", __getattr__=get_qt_class)
    register_module(
        "ctk",
        *map(get_wrapper_class, widgets.CTK_CLASSES),
        dicom.ctkDICOMIndexer,
        ctkErrorLogLevel=SimpleNamespace(Warning=WARNING_LEVEL),
    )
    slicer.dicomDatabase = dicom.Database()
    register_module("SampleData", SampleDataLogic)
    register_module("slicer.i18n", tr=lambda text: text, translate=lambda context, text: text)
    register_module(
        "slicer.ScriptedLoadableModule", *(cls for name, cls in vars(scripted).items() if name[:8] == "Scripted")
    )
    for cls in (*widgets.MRML_CLASSES, scripted.qSlicerScriptedLoadableModuleWidget):
        setattr(slicer, cls.__name__, get_wrapper_class(cls))
    slicer.qSlicerScriptedLoadableModule = scripted.qSlicerScriptedLoadableModule
    application = Application(create_scene(directory.name))
    slicer.app = wrap(application)

    sys.path[:0] = [str(path.parent) for path in module_paths]
    for path in module_paths:
        setattr(slicer.modules, path.stem.lower(), scripted.qSlicerScriptedLoadableModule(path))
    application.invoke_slots("startupCompleted()")
