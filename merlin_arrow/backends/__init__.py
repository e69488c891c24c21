"""One small class per framework. Importing this package imports none of the frameworks."""

from merlin_arrow.backends import cupy, jax, tensorflow, torch
from merlin_arrow.backends.base import Array, Backend, HostArray, Level
from merlin_arrow.backends.numpy import NUMPY
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.backends.registry import available_backends, backend_of, get_backend

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "HostArray",
    "Level",
    "Primitives",
    "available_backends",
    "backend_of",
    "cupy",
    "get_backend",
    "jax",
    "tensorflow",
    "torch",
]
