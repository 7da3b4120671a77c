"""Restore whole slots, and take states from inside a prefill. Needs torch and Triton alone."""

from .layout import CLEAR
from .restorer import Restorer

__all__ = ["CLEAR", "Restorer"]
