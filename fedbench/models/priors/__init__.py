"""Generators of natural images, which narrow an attack's search."""
