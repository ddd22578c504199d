"""Federated algorithms: what the server sends, how a client trains, and how the mean update is applied."""
