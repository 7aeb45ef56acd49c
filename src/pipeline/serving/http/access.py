"""Access control: a bearer token or, without one, checks of the Host and Origin headers."""

import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Self

from pipeline.errors import InputError

TOKEN_VARIABLE = "PIPELINE_SERVE_TOKEN"
_VISIBLE_ASCII = re.compile(r"[!-~]*")
_PORT_SUFFIX = re.compile(r":\d*$")


@dataclass(frozen=True)
class AccessPolicy:
    token: str = field(default="", repr=False)
    allows_any_host: bool = False

    @classmethod
    def from_environment(cls, address: str, allow_unauthenticated: bool) -> Self:
        """Return the policy of a server on the IP `address`. Raise InputError if it needs a token that is not set."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not _VISIBLE_ASCII.fullmatch(token):
            raise InputError(f"{TOKEN_VARIABLE} must consist of ASCII letters, digits and punctuation, with no spaces.")
        if not (token or allow_unauthenticated or _is_loopback(address)):
            raise InputError(
                f"Other machines can reach `--host {address}`. Set {TOKEN_VARIABLE} to a secret that clients send as "
                '"Authorization: Bearer TOKEN", or pass --allow-unauthenticated.'
            )
        return cls(token, allow_unauthenticated)

    def find_rejection(self, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """Return the status and the message that reject a request with `headers`, or None if it is allowed."""
        if self.token:  # A foreign web page cannot know the token, so any Host and Origin are safe.
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(credentials.strip().encode(), self.token.encode()):
                return None
            return 401, f'Send the server\'s {TOKEN_VARIABLE} in the header "Authorization: Bearer TOKEN".'
        host, origin = headers.get("host", ""), headers.get("origin")
        # With DNS rebinding, a web page reaches loopback under its own host name.
        is_allowed_host = self.allows_any_host or _is_loopback(_PORT_SUFFIX.sub("", host).strip("[]"))
        if is_allowed_host and origin in (None, f"http://{host}", f"https://{host}"):
            return None
        return 403, f"The Host or Origin header is not allowed. Behind a proxy, set {TOKEN_VARIABLE}."


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
