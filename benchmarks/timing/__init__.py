"""Times every attack, method, purifier and detector: `python -m benchmarks.timing`."""
