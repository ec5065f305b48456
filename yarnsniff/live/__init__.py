"""The live monitor, its triggers and the flight recorder."""
