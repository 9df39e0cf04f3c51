"""Objectives other than the cross-entropy of adversarial inputs."""
