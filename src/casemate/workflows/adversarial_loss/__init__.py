"""A training method as a loss function, for a custom training loop."""

from casemate.workflows.adversarial_loss.criterion import AdversarialLoss

__all__ = ["AdversarialLoss"]
