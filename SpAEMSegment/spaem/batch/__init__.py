"""One method on a whole cohort: a segmentation for each case, a results table and a contact sheet."""

from spaem.batch.discovery import find_jobs
from spaem.batch.run import run_batch
from spaem.batch.summary import BatchResult

__all__ = ["BatchResult", "find_jobs", "run_batch"]
