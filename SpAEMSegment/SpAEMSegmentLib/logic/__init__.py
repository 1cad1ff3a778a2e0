"""The logic layer: nodes to images, and results to nodes. It needs no panel and does not import Qt."""
