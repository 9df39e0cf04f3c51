"""Tasks define the attacker's goal, and how model outputs are decoded and scored."""
