"""Differential privacy and its accounting."""
