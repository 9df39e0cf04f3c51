"""Methods made for unions, patches, perceptual bounds, words and malware."""
