import torch


def flatten_tensors(tensors):
    """Concatenate the values of the dictionary `tensors` into one vector."""
    return torch.cat([value.flatten() for value in tensors.values()])
