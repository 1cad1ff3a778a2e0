"""Training of the sweep and still networks for conventional transrectal ultrasound."""
