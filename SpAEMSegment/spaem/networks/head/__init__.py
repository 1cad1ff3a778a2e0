"""The head network, which predicts a head's structures and abnormal tissue at 2 mm."""

from spaem.networks.head.anatomy import Anatomy, predict_anatomy
from spaem.networks.head.downsampling import DownsampledScan, downsample_scan

__all__ = ["Anatomy", "DownsampledScan", "downsample_scan", "predict_anatomy"]
