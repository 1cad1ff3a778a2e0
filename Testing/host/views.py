"""The red slice view: Slicer's own slice logic and segmentation display, rendered off screen."""

import functools

import slicer
import vtk


class SliceWidget:
    SIZE = (400, 300)
    visible = True

    def __init__(self, application_logic):
        self.application_logic = application_logic
        self.logic = slicer.vtkMRMLSliceLogic()
        self.logic.SetMRMLApplicationLogic(application_logic)
        self.logic.SetMRMLScene(slicer.mrmlScene)
        self.logic.AddSliceNode("Red").SetOrientationToAxial()
        self.logic.ResizeSliceNode(*self.SIZE)

    def sliceLogic(self):
        return self.logic

    def mrmlSliceNode(self):
        return self.logic.GetSliceNode()

    def sliceView(self):
        return self

    def interactor(self):
        return self.window.GetInteractor()

    def scheduleRender(self):
        self.is_render_requested = True

    @functools.cached_property
    def window(self):
        window, renderer, actor = vtk.vtkRenderWindow(), vtk.vtkRenderer(), vtk.vtkActor2D()
        window.SetOffScreenRendering(True)
        window.SetSize(*self.SIZE)
        window.SetMultiSamples(0)
        window.AddRenderer(renderer)
        self.events = vtk.vtkGenericRenderWindowInteractor()
        self.events.SetInteractorStyle(None)
        self.events.SetRenderWindow(window)
        self.mapper = vtk.vtkImageMapper()
        self.mapper.SetColorWindow(255)
        self.mapper.SetColorLevel(127.5)
        actor.SetMapper(self.mapper)
        renderer.AddViewProp(actor)
        self.actor = actor
        self.managers = slicer.vtkMRMLDisplayableManagerGroup()
        self.managers.SetRenderer(renderer)
        manager = slicer.vtkMRMLSegmentationsDisplayableManager2D()
        manager.SetMRMLApplicationLogic(self.application_logic)
        self.managers.AddDisplayableManager(manager)
        self.managers.SetMRMLDisplayableNode(self.mrmlSliceNode())
        self.is_render_requested = True
        for source, event in ((self.managers, "UpdateEvent"), (self.logic, "ModifiedEvent")):
            source.AddObserver(event, lambda *_: setattr(self, "is_render_requested", True))
        return window

    def forceRender(self):
        window, connection = self.window, self.logic.GetImageDataConnection()
        self.mapper.SetInputConnection(connection)
        self.actor.SetVisibility(connection is not None)
        window.Render()
        self.is_render_requested = False

    def renderWindow(self):
        """Render only if Slicer has requested it, so that a change without a modified event stays invisible."""
        if self.window and self.is_render_requested:
            self.forceRender()
        return self.window


class LayoutManager:
    def __init__(self, application_logic):
        self.red = SliceWidget(application_logic)
        self.logics = vtk.vtkCollection()
        self.logics.AddItem(self.red.logic)
        application_logic.SetSliceLogics(self.logics)

    def setLayout(self, layout):
        self.layout = layout
        slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLLayoutNode").SetViewArrangement(layout)

    def sliceViewNames(self):
        return ("Red",)

    def sliceWidget(self, name):
        return {"Red": self.red}[name]

    def mrmlSliceLogics(self):
        return self.logics
