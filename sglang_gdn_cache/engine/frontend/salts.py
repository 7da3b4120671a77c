"""Gives a request the `cache_salt` of its body, on the routes whose own code would drop it."""

import reprlib

from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from sglang.srt.managers.req import Req

from sglang_gdn_cache.engine.frontend import Json, keys
from sglang_gdn_cache.engine.seams import writes

FIELD = "cache_salt"
# Internal. An embedding request has no field for a salt, so it travels in `custom_params`.
_CARRIED = "gdn_salt"


def salt_in(body: Json) -> object:
    """The salt as it was sent. Ollama's clients pass on only the fields that are in `options`."""
    salt, options = body.get(FIELD), body.get("options")
    return options.get(FIELD) if salt in (None, "") and isinstance(options, dict) else salt


@writes(GenerateReqInput, "cache_salt")
def apply(obj: GenerateReqInput, salt: object, instances: object) -> None:
    """Give `obj` the salt that its route has dropped. Raises a `ValueError` for a bad one.

    Each of Vertex's `instances` may have a salt of its own.
    """
    if obj.cache_salt in (None, ""):
        # SGLang checks a list, which has a salt for each prompt of a batch.
        obj.cache_salt = salt if instances and isinstance(salt, list) else _checked(salt)
    if isinstance(instances, list):
        own = [_checked(instance.get(FIELD)) for instance in instances]
        if any(own):
            common = _checked(obj.cache_salt) or ""
            obj.cache_salt = [each or common for each in own]


@writes(EmbeddingReqInput, "sampling_params")
def carry(obj: EmbeddingReqInput, salt: object) -> None:
    """Send an embedding request's salt to the scheduler, where `carried_key` reads it."""
    if salt := _checked(salt):
        given = obj.sampling_params = obj.sampling_params or {}
        for params in given if isinstance(given, list) else [given]:
            params["custom_params"] = (params.get("custom_params") or {}) | {_CARRIED: salt}


def carried_key(req: Req) -> str:
    """What the salt that `carry` has sent adds to a request's `extra_key`. Empty without one."""
    params = req.sampling_params.custom_params
    salt = params.get(_CARRIED) if isinstance(params, dict) else None
    return str(keys.separated(FIELD, salt)) if isinstance(salt, str) else ""


def _checked(salt: object) -> str | None:
    if not isinstance(salt, str | None):
        raise ValueError(f"{FIELD} must be a string; got {reprlib.repr(salt)}")
    return salt or None
