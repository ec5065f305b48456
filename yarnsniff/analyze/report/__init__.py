"""The page that `diagnose --html` writes."""
