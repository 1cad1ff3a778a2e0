"""Training of the two prostate models that learn from real patients: T2 MRI and micro-ultrasound."""
