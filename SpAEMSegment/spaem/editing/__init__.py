"""A reader's corrections to a result. They work on labels alone, so they need no fit and outlast one."""

from spaem.editing.corrections import Corrections
from spaem.editing.corrector import LabelCorrector
from spaem.editing.ends import Ends

__all__ = ["Corrections", "Ends", "LabelCorrector"]
