"""Simulated scans with known labels, for the demo, the starter prior, sample data and tests."""
