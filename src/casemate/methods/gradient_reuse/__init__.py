"""Methods that reduce attack cost by reusing gradients or earlier perturbations."""
