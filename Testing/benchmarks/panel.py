"""Both panels: in desktop Slicer if there is one, which runs this file, and else in the headless host."""

import importlib
import itertools
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

CASE_COUNT = 8
WINDOW = 1920, 1080
TIMEOUT_SECONDS = 600  # Seconds.


def run(data):
    from run import find_slicer, run_in_slicer

    if slicer := find_slicer():
        rows = run_in_slicer(slicer, Path(__file__), data.resolve() if data else "")
        if rows is None:
            raise RuntimeError("the benchmark failed in desktop Slicer")
        return json.loads(rows)
    import host

    host.start()
    return list(measure(data, "panel, headless"))


def time_call(action):
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def generate_inputs(data):
    """Each input's name, method and image, and whether it is of the usual size."""
    from spaem.files import read_image
    from spaem.phantoms.brain import brain_phantom
    from spaem.phantoms.ultrasound import CLINICAL_SPACING, ultrasound_phantom

    if data:
        sweep, head = read_image(data / "trus-clinical" / "stepper.nrrd"), read_image(next(data.glob("brainweb/t1*")))
    else:
        sweep, head = ultrasound_phantom(0, spacing=CLINICAL_SPACING, typical=True)[0], brain_phantom(0)[0][0]
    middle = sweep.shape[0] // 2
    frame = sweep.cropped((slice(middle, middle + 1), slice(None), slice(None)))
    large = sweep.with_array(sweep.array.repeat(10, axis=0)).with_spacing(sweep.spacing[::-1] / [1, 1, 10])
    for kind, method, image in [
        ("sweep", "outline", sweep),
        ("head", "tissue", head),
        ("frame", "outline", frame),
        ("sweep, ten times the slices", "outline", large),
    ]:
        yield f"{kind}, {'×'.join(map(str, image.shape[::-1]))}", method, image, image in (sweep, head)


class FreezeMonitor:
    """Runs the event loop, and notes the longest time for which it could not."""

    def __init__(self):
        import qt

        self.loop, self.timer = qt.QEventLoop(), qt.QTimer()
        self.timer.connect("timeout()", lambda: self.loop.quit())

    def __call__(self, action, done):
        """Seconds from `action` until `done()`."""
        ticks = [time.perf_counter()]
        action()
        self.timer.start(1)
        while not done():
            ticks.append(time.perf_counter())
            if ticks[-1] > ticks[0] + TIMEOUT_SECONDS:
                raise TimeoutError(f"{action} came to nothing")
            self.loop.exec_()
        self.timer.stop()
        ticks.append(time.perf_counter())
        self.freeze = max(after - before for before, after in itertools.pairwise(ticks))
        return ticks[-1] - ticks[0]


def time_module_import():
    """Loading both modules again, from their files."""
    names = [name for name in ("SpAEMSegment", "SpAEMPrior") if name in sys.modules]
    loaded = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(tuple(names))}
    elapsed_seconds = time_call(lambda: [importlib.import_module(name) for name in names])
    sys.modules.update(loaded)
    return elapsed_seconds


def measure(data, interface):
    def row(subject, feature, elapsed_seconds, peer=None, peer_seconds=None, remark=None):
        values = {
            "seconds": elapsed_seconds,
            "peak_mb": None,
            "accuracy": remark,
            "peer": peer,
            "peer_seconds": peer_seconds,
        }
        return {"feature": feature, "interface": interface, "input": subject, **values}

    import slicer

    from SpAEMCommonLib import widgets

    if window := slicer.util.mainWindow():
        window.resize(*WINDOW)
    slicer.app.layoutManager().setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView)
    yield row("", "loading the modules", time_module_import())
    yield row("", "first opening the panel", time_call(lambda: slicer.util.selectModule("SpAEMSegment")))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        widgets.askSavePath = lambda title, suggestion, kinds: directory / suggestion
        for subject, method, image, is_typical in generate_inputs(data):
            slicer.mrmlScene.Clear()
            session = Session(method, image)
            for values in itertools.chain(
                session.measure_runs(is_typical),
                session.measure_sliders(is_typical),
                session.measure_edits(),
                session.measure_buttons(directory) if is_typical else (),
            ):
                yield row(subject, *values)
        slicer.mrmlScene.Clear()
        for values in measure_pair():
            yield row("two stills", *values)
        slicer.mrmlScene.Clear()
        for values in measure_cohort(directory, data):
            yield row(*values)
    slicer.mrmlScene.Clear()


def measure_pair():
    import slicer

    from SpAEMCommonLib import nodes
    from SpAEMSegmentLib import samples

    first, second = samples.addStills()
    session = Session("outline", nodes.imageFromVolume(first))
    logic, panel = session.logic, session.panel
    logic.parameters.secondStill = second
    session.wait_until_idle()
    yield "click to figures", session.monitor(session.ui.segmentButton.click, lambda: logic.report)
    yield "longest freeze during a run", max(session.monitor.freeze, session.wait_until_idle())
    line, view = logic.result.lines[0], slicer.app.layoutManager().sliceWidget("Red").sliceView()

    def drag(point):
        line.SetNthControlPointPositionWorld(1, point)
        panel.refresh()
        view.forceRender()

    points_ras = nodes.getDefinedPoints(line)[1] + [[step, 0, 0] for step in range(1, 8)]
    yield "dragged line to figures and rendered slice", median(time_call(partial(drag, point)) for point in points_ras)
    session.wait_until_idle()


def measure_cohort(directory, data):
    """The jobs that take a folder of cases."""
    import slicer

    from spaem.files import write_image
    from spaem.phantoms.ultrasound import ultrasound_phantom

    cases, subject = data / "trus" if data else directory, "trus" if data else f"{CASE_COUNT} phantoms"
    for seed in range(0 if data else CASE_COUNT):
        for part, image in zip(("images", "labels"), ultrasound_phantom(seed), strict=True):
            write_image(directory / part / f"case{seed}.nrrd", image)
    monitor = FreezeMonitor()

    def measure_click(feature, button, outcome):
        monitor(lambda: None, lambda: not panel.isBusy)
        elapsed_seconds = monitor(button.click, lambda: not panel.isBusy)
        if not outcome():
            raise RuntimeError(f"{feature} gave no result: {panel.ui.messageLabel.text}")
        return [(subject, feature, elapsed_seconds), (subject, f"longest freeze during {feature}", monitor.freeze)]

    panel = slicer.util.getModuleWidget("SpAEMSegment").panel
    ui = panel.ui
    ui.batchInputPath.currentPath, ui.batchOutputPath.currentPath = str(cases / "images"), str(directory / "out")
    yield from measure_click("batch", ui.batchButton, (directory / "out" / "results.csv").exists)
    yield from measure_click("opening the worklist", ui.worklistButton, lambda: panel.logic.report)
    yield from measure_click("Next in the worklist", ui.nextButton, lambda: panel.logic.report)

    slicer.util.selectModule("SpAEMPrior")
    panel = slicer.util.getModuleWidget("SpAEMPrior").panel
    panel.logic.addFolder(cases / "labels", cases / "images")
    yield from measure_click("default validation", panel.ui.validateButton, lambda: panel.ui.scoresButton.enabled)


class Session:
    """One scan in the panel, in the four-up layout. Each method gives rows: a feature, its seconds, and any more."""

    def __init__(self, method, image):
        import slicer

        from SpAEMCommonLib import nodes
        from SpAEMSegmentLib.interaction import slice_views

        self.method, self.image, self.monitor = method, image, FreezeMonitor()
        self.panel = slicer.util.getModuleWidget("SpAEMSegment").panel
        self.ui, self.logic = self.panel.ui, self.panel.logic
        self.views = [widget.sliceView() for widget in slice_views.getSliceWidgets() if widget.visible]
        self.volume = nodes.addVolume(image, "scan")
        self.logic.selectScan(self.volume, method)
        slicer.util.setSliceViewerLayers(background=self.volume, fit=True)
        self.render()

    def render(self):
        for view in self.views:
            view.forceRender()

    def wait_until_idle(self, action=lambda: None):
        """The longest freeze until all is done and drawn."""
        self.monitor(action, lambda: not self.panel.isBusy)
        freeze, deadline = self.monitor.freeze, time.monotonic() + 0.1
        self.monitor(lambda: None, lambda: time.monotonic() > deadline)
        return max(freeze, self.monitor.freeze)

    def time_until_drawn(self, action):
        """Seconds until the slices show what `action` did, which is a preview or a change of the segments."""
        from SpAEMCommonLib import nodes

        node = self.panel.parameters.result
        before = nodes.getChangeKey(node)
        elapsed_seconds = self.monitor(
            action, lambda: self.panel.controller.slicePreview.result or nodes.getChangeKey(node) != before
        )
        return elapsed_seconds + time_call(self.render)

    def measure_runs(self, is_typical):
        import slicer

        from spaem.outline import segment
        from spaem.tissue import segment_tissue

        ui, monitor, runner = self.ui, self.monitor, self.panel.runner

        def direct():
            return (segment(self.image) if self.method == "outline" else segment_tissue([self.image])).labels()

        def reset_scene():
            for node in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
                slicer.mrmlScene.RemoveNode(node)
            self.logic.reset()
            self.wait_until_idle()

        direct()
        fits, clicks, freezes = [], [], []
        for repeat in range(3):
            reset_scene()
            fits.append(time_call(direct))
            if is_typical and not repeat:
                stop = time.perf_counter() + fits[-1] / 3
                monitor(ui.segmentButton.click, lambda stop=stop: time.perf_counter() > stop)
                free = monitor(ui.cancelButton.click, lambda: not runner.isBusy)
                yield "Cancel, until the panel is free", free
                yield (
                    "Cancel, until the thread has stopped",
                    free + monitor(lambda: None, lambda: not runner.hasActiveThreads),
                )
                reset_scene()
            clicks.append(monitor(ui.segmentButton.click, lambda: self.logic.report) + time_call(self.render))
            freezes.append(max(monitor.freeze, self.wait_until_idle()))
        yield "click to figures", median(clicks), "the same fit, called directly", median(fits)
        yield "longest freeze during a run", median(freezes)
        area = ui.segmentButton
        while area and not area.inherits("QScrollArea"):
            area = area.parent()
        if area and is_typical:
            yield (
                "the main view",
                None,
                None,
                None,
                f"scrolls by {area.verticalScrollBar().maximum} of {WINDOW[1]} pixels",
            )

    def measure_sliders(self, is_typical):
        ui, count = self.ui, f"{len(self.views)} rendered slices"
        for name, slider in {"α": ui.alphaSlider, **({"β": ui.betaSlider} if self.method == "tissue" else {})}.items():
            values = [value / 100 for value in range(5, 44, 3) if abs(value / 100 - slider.value) > 0.005]
            frames = [self.time_until_drawn(partial(slider.setValue, value)) for value in values]
            freeze = self.wait_until_idle()
            peer = (
                ("updateSegmentBinaryLabelmapFromArray", self.time_slicer_update(name, values[::4]))
                if is_typical
                else ()
            )
            yield f"{name} to {count}", median(frames), *peer
            yield f"longest freeze while dragging {name}", max(freeze, *frames)
            self.wait_until_idle(ui.resetButton.click)
        self.logic.result.setVisible(False)
        yield f"of which Slicer's drawing of {count} alone", median(time_call(self.render) for _ in range(7))
        self.logic.result.setVisible(True)

    def time_slicer_update(self, name, values):
        """Seconds to show the same labels through Slicer's own call."""
        import slicer

        from SpAEMCommonLib import segments

        result, fit = self.logic.result, self.logic.cachedFit.fit
        result.setVisible(False)
        other = segments.addSegmentation(result.getLabels(), result.classes, "peer", self.volume)
        other.SetReferenceImageGeometryParameterFromVolumeNode(self.volume)

        def show(value):
            array = fit.labels(**{"alpha" if name == "α" else "beta": value}).array
            for key, label in result.classSegments.valuesById.items():
                slicer.util.updateSegmentBinaryLabelmapFromArray((array == label).view("u1"), other, key, self.volume)
            self.render()

        elapsed_seconds = median(time_call(partial(show, value)) for value in values)
        slicer.mrmlScene.RemoveNode(other)
        result.setVisible(True)
        return elapsed_seconds

    def measure_edits(self):
        import numpy as np

        from SpAEMSegmentLib.logic import markups

        if self.method != "outline":
            return
        labels, points = self.logic.result.getLabels(), markups.addPoints(self.panel.parameters)
        inside = np.argwhere(labels.array)
        points_ras = labels.to_ras(inside[inside[:, 2].argmax()]) + np.outer(range(8), labels.directions[:, 2])
        self.wait_until_idle()
        moves = [self.time_until_drawn(lambda: points.AddControlPointWorld(points_ras[0]))]
        moves += [
            self.time_until_drawn(partial(points.SetNthControlPointPositionWorld, 0, point))
            for point in points_ras[1:4]
        ]
        yield "correction point to rendered slices", median(moves)
        self.wait_until_idle()
        drag_to = self.panel.controller.beginEdit().startDrag(points_ras[3])
        drag_seconds = [self.time_until_drawn(partial(drag_to, end)) for end in points_ras[4:]]
        yield "dragged contour to rendered slices", median(drag_seconds)
        yield "longest freeze after that drag", self.wait_until_idle()

    def measure_buttons(self, directory):
        import numpy as np

        buttons_by_method = {
            "outline": ["undo", "redo", "swap", "swap", "gallery", "gallery"],
            "tissue": ["undo", "redo", "structures", "hide", "maps"],
        }
        both = ["hide", "hide", "show3D", "show3D", "approve", "copy", "report", "labelmap", "surface", "approve"]
        freezes = {}
        for name in both + buttons_by_method[self.method]:
            button = getattr(self.ui, f"{name}Button")
            if not button.enabled:
                raise RuntimeError(f"{button.text} is disabled: {button.toolTip}")
            freezes.setdefault(button.text, []).append(self.wait_until_idle(button.click))
            if name == "surface" and self.method == "outline":
                (path,) = directory.glob("*.stl")
                corners = np.fromfile(path, "<3f4,(3,3)<f4,<u2", offset=84)["f1"].astype(float)
                error = np.linalg.det(corners).sum() / 6000 / self.logic.report.total.volume_ml - 1
                yield "STL", None, None, None, f"{path.stat().st_size / 1e6:.2f} MB, volume {error:+.2%}"
        for caption, durations in freezes.items():
            yield f"longest freeze during {caption.rstrip('.…')}", max(durations)


if __name__ == "__main__":
    import slicer

    outcome, directory = os.environ["SPAEM_SCRIPT"].split("\n")
    try:
        Path(outcome).write_text(json.dumps(list(measure(Path(directory) if directory else None, "panel, desktop"))))
    finally:
        slicer.util.exit(0)
