"""Converts protobuf bodies to JSON and back."""
