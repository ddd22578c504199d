"""Robust and secure aggregation."""
