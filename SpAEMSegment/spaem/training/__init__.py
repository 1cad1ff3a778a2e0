"""The trainer of every shipped model. It needs PyTorch, so no other package imports it."""
