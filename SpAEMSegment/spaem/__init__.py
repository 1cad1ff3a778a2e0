"""Prostate outlines in ultrasound and brain tissue classes in MRI. Research software, not a medical device."""

from spaem.version import get_version

__version__ = get_version()
