"""Attacks. Nothing here may import the private data or the scoring."""
