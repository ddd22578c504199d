"""Backdoor attacks by whoever supplies the clients' training data."""
