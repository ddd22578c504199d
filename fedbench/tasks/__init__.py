"""Batching, loss and quality for each kind of learning problem."""
