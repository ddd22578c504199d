"""Defenses that transform an update on the client."""
