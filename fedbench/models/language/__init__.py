"""Causal language models with LoRA adapters."""
