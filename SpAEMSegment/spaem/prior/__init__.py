"""Making a prior: the rules for a cohort, augmentation, training and tuning."""

from spaem.model.box import Box
from spaem.model.prior import Prior, starter_prior
from spaem.model.settings import PriorSettings
from spaem.prior.build import build_prior
from spaem.prior.cases import Case, case_problem

__all__ = ["Box", "Case", "Prior", "PriorSettings", "build_prior", "case_problem", "starter_prior"]
