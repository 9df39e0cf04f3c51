"""Results as JSON, plain text and HTML: a subpackage for each kind, and their shared code."""
