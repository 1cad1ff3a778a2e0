"""The U-Net's forward pass in NumPy, and the shipped networks with their weights."""
