"""Membership inference: what every task has in common."""
