"""Defenses that act on data, participation, updates and aggregation."""
