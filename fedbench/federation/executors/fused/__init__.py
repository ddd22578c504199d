"""Local training without autograd, several clients at once, for models that are a chain of standard layers."""
