"""Writes a fit's labels and record into the scene."""

from dataclasses import replace

from slicer.i18n import tr as _

from spaem.core.image import Image
from spaem.core.settings import Settings
from spaem.pipeline import FitRecord
from SpAEMCommonLib import calibration, dicom_metadata, source_files, volume_loading
from SpAEMSegmentLib.logic.correcting import CorrectedLabels
from SpAEMSegmentLib.logic.fitting import CachedFit, SliderValues
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_records import ResultRecord, encodeEnds


def createRecord(
    parameters: Parameters,
    cachedFit: CachedFit,
    settings: Settings,
    sliderValues: SliderValues,
    corrected: CorrectedLabels,
    fit: FitRecord,
) -> ResultRecord:
    """Return `fit` completed with what only the scene knows: the scan's flags and spacing."""
    volume = parameters.requireVolume()
    scanFlags = (*volume_loading.getReadFlags(volume), *calibration.getSpacingFlags(volume, parameters.isProstate))
    sliderDetails = {name: value for name, value in sliderValues.items() if fit.details.get(name) is not None}
    fit = replace(
        fit,
        flags=(*fit.flags, *scanFlags),
        details={
            **fit.details,
            **sliderDetails,
        },
        settings=settings.to_dict(),
        spacing=list(volume.GetSpacing()),
        uncalibrated=cachedFit.image.uncalibrated,
    )
    point = fit.least_certain_point
    index = None if point is None else corrected.labels.to_index(point).tolist()
    return ResultRecord(fit, ends=encodeEnds(corrected.corrections.ends), leastCertainIndex=index)


def storeLabels(
    parameters: Parameters, previous: Result | None, corrected: CorrectedLabels, record: ResultRecord
) -> Result:
    """Update `previous` if possible. Otherwise hide it, and return a new result that has its other structures."""
    if previous and previous.canUpdateInPlace(corrected.labels, record.fit.classes):
        diameters = previous.placedDiameters
        previous.writeFit(corrected, record)
        if diameters:
            previous.storeDetails(dragged=diameters)
        return previous
    volume, name = parameters.requireVolume(), _("{name} outline") if parameters.isProstate else _("{name} tissues")
    result = Result.create(corrected.labels, record, volume, name.format(name=volume.GetName()))
    result.setCorrections(corrected)
    if previous:
        previous.flushPendingUpdates()
        previous.setVisible(False)
        result.otherStructures.write(previous.otherStructures.read(corrected.labels))
        result.classSegments.setSurfaceShown(previous.classSegments.hasSurface)
    return result


def storeScanMetadata(parameters: Parameters, image: Image) -> None:
    """Store on the scans' nodes what their files say, because saving the scene rewrites those files."""
    volume = parameters.requireVolume()
    calibration.storeCalibration(volume, image)
    source_files.storeNiftiForms(volume, source_files.getNiftiForms(volume))
    for channel in parameters.channels:
        dicom_metadata.storeContrast(channel)
