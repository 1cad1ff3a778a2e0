"""The SpAEMPrior module: its logic, its panel and its self-test."""
