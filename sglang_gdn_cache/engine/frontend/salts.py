"""Gives a request the `cache_salt` of its body, on the routes whose own code would drop it."""

import reprlib
from collections.abc import Callable

from sglang_gdn_cache.engine.frontend import keys
from sglang_gdn_cache.engine.launch import settings
from sglang_gdn_cache.engine.seams.client_shapes import Embedding, Generation, Json
from sglang_gdn_cache.engine.seams.shapes import Req

FIELD = "cache_salt"
# Internal. An embedding request has no field for a salt, so it travels in `custom_params`.
_CARRIED = "gdn_salt"


def salt_in(body: Json) -> object:
    """The salt as it was sent. Ollama's clients pass on only the fields that are in `options`."""
    salt, options = body.get(FIELD), body.get("options")
    return options.get(FIELD) if salt in (None, "") and isinstance(options, dict) else salt


def apply(obj: Generation, salt: object, instances: object) -> None:
    """Raises a `ValueError` for a bad salt. Each of Vertex's `instances` may have its own."""
    if obj.cache_salt in (None, ""):
        # SGLang checks a list, which has a salt for each prompt of a batch.
        obj.cache_salt = salt if instances and isinstance(salt, list) else _checked(salt)
    if isinstance(instances, list):
        own = [_checked(instance.get(FIELD)) for instance in instances]
        if any(own):
            common = _checked(obj.cache_salt) or ""
            obj.cache_salt = [each or common for each in own]


def carry(obj: Embedding, salt: object) -> None:
    """Send an embedding request's salt to the scheduler, where `separate` applies it."""
    if salt := _checked(salt):
        given = obj.sampling_params = obj.sampling_params or {}
        for params in given if isinstance(given, list) else [given]:
            params["custom_params"] = (params.get("custom_params") or {}) | {_CARRIED: salt}


def separate(original: Callable[..., None], scheduler: object, req: Req) -> None:
    """Runs in the scheduler on each new request, before it is matched."""
    params = req.sampling_params.custom_params
    salt = params.get(_CARRIED) if isinstance(params, dict) else None
    if isinstance(salt, str) and settings.enabled():
        # SGLang reads an adapter's id off the key's end.
        req.extra_key = f"{keys.separated(FIELD, salt)}{req.extra_key or ''}"
    original(scheduler, req)


def _checked(salt: object) -> str | None:
    if not isinstance(salt, str | None):
        raise ValueError(f"{FIELD} must be a string; got {reprlib.repr(salt)}")
    return salt or None
