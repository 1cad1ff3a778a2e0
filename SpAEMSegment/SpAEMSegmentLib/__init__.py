"""SpAEM Segment's panel and logic."""
