"""A report as sentences for a radiologist's dictation."""

from spaem.measure.approval import format_approval_status
from spaem.measure.formatting import format_measurement
from spaem.measure.report import Report


def format_dictation(report: Report) -> str:
    """Return the measurements as sentences, followed by the flags' messages and the approval status."""
    measurements = _format_brain_volumes(report) if report.tissue else _format_organ_measurements(report)
    messages = [flag.message for flag in report.flags]
    return " ".join([measurements or "No size can be given.", *messages, f"{format_approval_status(report.approval)}."])


def _format_organ_measurements(report: Report) -> str:
    total, diameters = report.total, report.total.diameters_mm
    if not diameters:
        return ""
    name = total.name.lower() if len(report.structures) == 1 else "organ"
    lengths = " × ".join(f"{length:.0f}" for length in diameters.values())
    text = f"The {name} measures {lengths} mm ({' × '.join(diameters)})"
    if total.volume_ml is None:
        return f"{text}, with an area of {total.area_mm2:.0f} mm²."
    text += f", with a volume of {total.volume_ml:.1f} mL {'from two planes' if report.views else 'by planimetry'}."
    if total.volume_range_ml:
        text += f" Its 90% range is {format_measurement(total.volume_range_ml, '.0f')} mL."
    if report.protrusion_mm:
        text += f" A median lobe protrudes {report.protrusion_mm:.0f} mm into the bladder."
    if total.psa_density is not None:
        text += f" With a PSA of {report.psa:g} ng/mL, the PSA density is {total.psa_density:.3f} ng/mL²."
    return text


def _format_brain_volumes(report: Report) -> str:
    volumes = {"intracranial": report.intracranial_ml, "brain without CSF": report.brain_ml}
    for tissue in report.structures:
        volumes[tissue.name if tissue.name.isupper() else tissue.name.lower()] = tissue.volume_ml
    phrases = [f"{name} {volume:.0f} mL" for name, volume in volumes.items() if volume is not None]
    return f"Volumes: {', '.join(phrases)}." if phrases else ""
