"""Training under noise, and defences that mask gradients."""
