"""Methods whose adversary or extra data comes from a network trained in the same run."""
