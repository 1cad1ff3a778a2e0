"""What is drawn in, or done with the mouse in, the slice views."""
