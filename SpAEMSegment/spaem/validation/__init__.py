"""Cross-validation: how well a prior built from some cases outlines the others."""

from spaem.validation.results import CaseScore, Validation
from spaem.validation.run import validate
from spaem.validation.settings import ValidationSettings

__all__ = ["CaseScore", "Validation", "ValidationSettings", "validate"]
