"""Ensembles whose members are trained to fail on different inputs."""
