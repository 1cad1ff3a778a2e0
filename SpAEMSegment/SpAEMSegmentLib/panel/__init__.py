"""The panel layer: one controller, and a section for each group of widgets."""
