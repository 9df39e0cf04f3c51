"""Measurements that accompany robust accuracy."""
