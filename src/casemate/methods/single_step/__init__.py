"""Single-step adversarial training, and remedies for catastrophic overfitting."""
