"""Brain MRI as CSF, grey and white matter, by adaptive Bayesian segmentation."""

from spaem.tissue.fit import TissueFit
from spaem.tissue.segment import segment_tissue
from spaem.tissue.settings import CONTRASTS, TISSUES, TissueSettings

__all__ = ["CONTRASTS", "TISSUES", "TissueFit", "TissueSettings", "segment_tissue"]
