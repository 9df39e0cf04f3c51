"""Randomised smoothing: certified radii for a smoothed classifier, at a stated confidence."""
