"""Defenses that drop poisoned examples before training."""
