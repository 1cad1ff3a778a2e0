"""What a prior learns from images: how the organ's shape varies and what its boundary looks like."""
