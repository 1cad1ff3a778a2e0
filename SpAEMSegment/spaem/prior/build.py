"""Building a prior from outlined cases."""

from collections.abc import Mapping, Sequence

from spaem.core.blas import single_threaded_blas
from spaem.core.execution import ProgressCallback, ignore_progress, make_monotonic
from spaem.model.prior import Prior
from spaem.model.settings import PriorSettings
from spaem.preprocessing.orientation import compute_orientation
from spaem.prior.cases import Case, collect_class_values, reject_duplicates
from spaem.prior.label_prior import build_label_prior


@single_threaded_blas()
def build_prior(
    cases: Sequence[Case],
    settings: PriorSettings = PriorSettings(),  # noqa: B008
    names: Mapping[int, str] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Prior:
    """Return the prior of `cases`. If two or more have images, it also learns the boundary and selects α.

    `names` are the classes' names by label value.
    """
    progress(0, "Checking the cases")
    values = collect_class_values(cases)
    reject_duplicates(cases)
    if all(case.image is None for case in cases):
        return build_label_prior(
            cases, [compute_orientation(case.labels) for case in cases], values, settings, names, progress
        )[0]
    # Learning needs SciPy, which is slow to import.
    from spaem.prior.learning import learn_prior

    return learn_prior(cases, values, settings, names, make_monotonic(progress))
