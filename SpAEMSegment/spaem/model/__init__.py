"""What a prior holds, and its file."""

from spaem.model.box import Box
from spaem.model.prior import Prior, starter_prior
from spaem.model.settings import PriorSettings

__all__ = ["Box", "Prior", "PriorSettings", "starter_prior"]
