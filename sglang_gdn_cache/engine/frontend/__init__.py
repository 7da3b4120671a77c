"""What the cache adds to requests and replies."""

from typing import Any

Json = dict[str, Any]
"""A body as its client sent it, or a reply."""
