"""Clients, server, rounds, and the hooks that attacks and defenses use."""
