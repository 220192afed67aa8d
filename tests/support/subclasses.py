"""Tensor subclasses of the kinds that low-precision libraries save."""

import torch


class Wrapper(torch.Tensor):
    """Presents itself as float32, whatever tensors it keeps."""

    def __new__(cls, shape, **parts):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)

    def __init__(self, shape, **parts):
        self.__dict__.update(parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Tagged(torch.Tensor):
    """An ordinary strided tensor of another class."""


def eight_bit(scale):
    return Wrapper((4,), codes=torch.ones(4, dtype=torch.uint8), scale=torch.tensor([scale]))
