"""Measures a result as it stands in the scene, with its edits, its other structures and its approval."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from slicer.i18n import tr as _

from spaem.core.errors import Flag, FlagCode
from spaem.editing.structures import OtherStructure
from spaem.measure import Report, Structure, measure
from spaem.measure.approval import format_approval_status, get_approval_blocker, override_flags
from spaem.pipeline import Fit
from spaem.pipeline.montage import get_record_method
from SpAEMCommonLib import calibration, nodes, tables
from SpAEMSegmentLib.logic.other_structures import (
    MaskGenerator,
    StructureSnapshot,
    createTargetGenerator,
    createUrethraGenerator,
)
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import TABLE_ROLE, TARGET_SEGMENT_ID, URETHRA_SEGMENT_ID
from SpAEMSegmentLib.logic.scene_records import JsonObject


@dataclass(frozen=True)
class Measurement:
    """`reportIfApproved` is what an approval would release, if `report` withholds its sizes for a reason that a reader
    can overrule. `brainSizes` are the sizes of a brain's structures, which the scene stores because they need the fit.
    """

    report: Report
    reportIfApproved: Report | None
    structures: list[StructureSnapshot]
    brainSizes: JsonObject | None

    @property
    def otherStructures(self) -> list[OtherStructure]:
        return [structure.toOtherStructure() for structure in self.structures if not structure.mask.isEmpty]


def getMeasurementKey(result: Result, parameters: Parameters) -> tuple[object, ...]:
    """Return a cache key of everything that `prepareMeasurement` reads."""
    volume = result.volume
    return (
        result.getSnapshot(),
        result.classes,
        result.placedDiameters,
        result.approval,
        result.otherStructures.getChangeKey(),
        volume and (volume.GetSpacing(), calibration.getCalibration(volume)),
        parameters.psa,
        parameters.margins,
        parameters.urethraDiameter,
        nodes.getDefinedPoints(parameters.urethraPoints).tolist(),
    )


def prepareMeasurement(result: Result, parameters: Parameters, fit: Fit | None) -> Callable[[], Measurement]:
    """Copy from the scene, and return a function that may run on any thread. `fit` is the result's, if it is known."""
    labels, record, approval, psa = result.getLabels(), result.record.fit, result.approval, parameters.psa
    flags, classes, axes, isEdited = list(record.flags), result.classes, result.axes, result.isEdited()
    if result.hasSpacingChanged:
        flags.append(Flag(FlagCode.UNCALIBRATED, _("The scan's spacing has changed: press Segment again."), True))
    elif result.volume and (known := calibration.getCalibration(result.volume)) and known.problem:
        labels = replace(labels, uncalibrated=known.problem)
    method, isPair = get_record_method(record.to_dict()), bool(result.montage)
    rotationDetails = {"rotation": sweep.to_dict()} if (sweep := result.sweep) else {}
    structures = [] if result.getStructureOmissionReason() else result.otherStructures.read(labels)
    generators = {} if approval or not structures else _createGenerators(result, parameters)

    def measureResult() -> Measurement:
        details = {**record.details, "edited_by_hand": isEdited}
        if fit and "sizes" in details:
            details["sizes"] = method.revise_fit(fit, record.settings, labels if isEdited else None).details["sizes"]
        currentStructures = [structure.regenerate(generators.get(structure.segmentId)) for structure in structures]

        def createReport(isApproved: bool) -> Report:
            reportFlags = override_flags(flags) if isApproved else flags
            reportDetails = details | ({"approved": isApproved} if isPair else {})
            report = method.measure(labels, classes, reportFlags, reportDetails, record.settings, axes, psa)
            sizes = (
                _measureStructure(one, report, rotationDetails) for one in currentStructures if not one.mask.isEmpty
            )
            return replace(report, other_structures=tuple(sizes), version=record.version)

        report, reportIfApproved = createReport(bool(approval)), None
        if not get_approval_blocker(report.flags):
            report = replace(report, approval=approval)
            reportIfApproved = createReport(True) if any(flag.withholds for flag in report.flags) else None
        return Measurement(report, reportIfApproved, currentStructures, details.get("sizes"))

    return measureResult


def storeMeasurement(result: Result, measurement: Measurement) -> None:
    """Update the result's name, tags and table node."""
    report = measurement.report
    if measurement.brainSizes != result.record.fit.details.get("sizes"):
        result.storeDetails(sizes=measurement.brainSizes)
    result.showFlagsInName(list(dict.fromkeys(flag.code for flag in report.flags)))
    if result.record.approval:  # It may have become void without any change of the labels.
        result.updateTags()
    tableName = _("{name} figures").format(name=result.record.name)
    nodes.moveToSameParent(tables.updateTable(result.node, TABLE_ROLE, tableName, getReportRows(report)), result.node)


def getReportRows(report: Report) -> list[list[str]]:
    """Return the report's table with its warnings and approval in every row, so that every copy includes them."""
    headings, *rows = report.to_table()
    for name, size, *_others in report.to_other_structures_table()[1:]:
        rows.append([name, size, *["-"] * (len(headings) - 2)])
    notes = [" ".join(flag.message for flag in report.flags), format_approval_status(report.approval)]
    return [[*headings, _("Warnings"), _("Approval")], *([*row, *notes] for row in rows)]


def _createGenerators(result: Result, parameters: Parameters) -> dict[str, MaskGenerator]:
    snapshot, generators = result.getSnapshot(), {}
    if (axes := result.axes) is not None:
        generators[TARGET_SEGMENT_ID] = createTargetGenerator(snapshot, axes, parameters.margins)
    if parameters.urethraPoints:
        points = nodes.getDefinedPoints(parameters.urethraPoints)
        generators[URETHRA_SEGMENT_ID] = createUrethraGenerator(snapshot.labels, points, parameters.urethraDiameter)
    return generators


def _measureStructure(structure: StructureSnapshot, report: Report, details: JsonObject) -> Structure:
    """Return the structure's size, unless `report` withholds sizes."""
    mask, withholdingFlags = structure.mask.image, [flag for flag in report.flags if flag.withholds]
    size = measure(
        mask.with_array(mask.array.view(np.uint8)), {1: structure.name}, withholdingFlags, details=details
    ).total
    return Structure(None, structure.name, size.voxels, size.volume_ml, size.area_mm2, truncated=size.truncated)
