"""Restore: copy or clear whole slots of a state pool. Needs torch and Triton alone."""

from .layout import CLEAR
from .restorer import Restorer

__all__ = ["CLEAR", "Restorer"]
