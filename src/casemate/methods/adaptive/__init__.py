"""Methods whose attack strength adapts to the example or to training progress."""
