"""Builds a schema file from Hadoop's jars, without Java."""
