"""Linking: deciding which anonymous updates come from the same client."""
