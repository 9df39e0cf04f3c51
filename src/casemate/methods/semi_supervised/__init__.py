"""Methods that can learn from examples without labels."""
