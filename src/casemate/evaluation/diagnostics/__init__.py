"""Checks for failed attacks and misleading results."""
