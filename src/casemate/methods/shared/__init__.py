"""Building blocks that several method families share."""
