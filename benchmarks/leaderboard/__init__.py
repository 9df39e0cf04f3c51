"""A comparison of every image method, with the same data, model and attacks."""
