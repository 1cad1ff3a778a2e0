"""The widgets of SpAEMPrior. They show the parameters and forward clicks to the logic."""
