"""SpAEMPrior without its panel: the case list, building and validation."""
