"""Methods that replace PGD with another inner attack in the same threats."""
