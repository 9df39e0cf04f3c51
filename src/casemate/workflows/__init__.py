"""The public verbs: `harden`, `audit`, `attack`, `certify`, `compare`, `predict` and `export`."""
