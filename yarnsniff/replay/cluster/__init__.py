"""Replays a whole cluster on one ResourceManager: simulated nodes, clients, and every attempt."""
