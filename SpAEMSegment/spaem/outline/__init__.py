"""SpAEM: outlining an organ by EM under a spatial prior."""

from spaem.outline.fit import OutlineFit, segment
from spaem.outline.pair import segment_pair
from spaem.outline.settings import OutlineSettings

__all__ = ["OutlineFit", "OutlineSettings", "segment", "segment_pair"]
