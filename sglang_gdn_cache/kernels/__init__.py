"""Kernels that restore state slots and snapshot a prefill. They need only torch and Triton."""

from .layout import CLEAR
from .restorer import Restorer

__all__ = ["CLEAR", "Restorer"]
