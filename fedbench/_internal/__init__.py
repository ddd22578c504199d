"""Caching, checkpoints, files, random streams and processes. Nothing here is public."""
