"""Add-ons, which combine with any method."""
