"""The session model, its file format, and extraction from captures."""
