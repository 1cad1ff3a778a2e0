"""Training of the head network, on synthetic images of whole-head labelmaps."""
