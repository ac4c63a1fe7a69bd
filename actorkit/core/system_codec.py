"""The codec of one system, which knows that system's refs and secrets."""

from __future__ import annotations

from typing import cast

from ..codec import Codec
from ..values import Address
from .ref import Ref
from .runtime import Runtime


def codec_for(
    runtime: Runtime | None, *, omits_blob_data: bool = False, only_small: bool = False
) -> Codec:
    """Without a system, the codec knows no secrets, and the refs that it decodes are unusable."""
    return Codec(_SystemHost(runtime), omits_blob_data=omits_blob_data, only_small=only_small)


class _SystemHost:
    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime

    def has_secret(self, json_text: str) -> bool:
        return self._runtime is not None and self._runtime.loop.has_secret(json_text)

    def owns(self, address: Address) -> bool:
        return self._runtime is None or (
            isinstance(address, Ref) and address._runtime is self._runtime
        )

    def address_of(self, path: str) -> Address:
        return Ref(cast(Runtime, self._runtime), path)
