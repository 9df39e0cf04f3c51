"""Analyses a model, searches for adversarial inputs, checks the search and scores the result."""
