"""One entry per method, and one case from its files to its report. The panel, commands and batch all use them."""

from spaem.pipeline.job import CaseResult, Job
from spaem.pipeline.method import OUTLINE, TISSUE, Fit, Inputs, InputType, Method, get_method, list_methods
from spaem.pipeline.record import FitRecord, build_provenance
from spaem.pipeline.run import run_job

__all__ = [
    "OUTLINE",
    "TISSUE",
    "CaseResult",
    "Fit",
    "FitRecord",
    "InputType",
    "Inputs",
    "Job",
    "Method",
    "build_provenance",
    "get_method",
    "list_methods",
    "run_job",
]
