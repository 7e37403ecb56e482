"""Who may call the server."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.server.requests import ApiError
from sparsexpert.settings.commands import ServeSettings

KEY_VARIABLE = "SPARSEXPERT_API_KEY"


@dataclass(frozen=True, repr=False)
class Access:
    """The key that clients must send, and the names by which they may call a server on loopback."""

    key: str | None
    #: None on any other address, which has names that we cannot know.
    hosts: frozenset[str] | None

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        """Refuse a request. The Host header is checked because a web page can point its own name at loopback."""
        host = headers.get("host", "").lower()
        name = host.rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host
        if self.hosts is not None and name not in self.hosts:
            raise ApiError(403, "The Host header must name this machine's loopback, such as localhost.", "bad_host")
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise ApiError(403, "Web pages of another origin may not call this server.", "bad_origin")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if (
            self.key
            and needs_key
            and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.key.encode()))
        ):
            raise ApiError(401, "The API key is wrong or missing; send 'Authorization: Bearer KEY'.", "invalid_api_key")


def listen(settings: ServeSettings) -> tuple[socket.socket, Access, str]:
    """Return a bound socket, who may use it, and its URL. An address other than loopback is refused without a key."""
    key = settings.api_key or os.environ.get(KEY_VARIABLE) or None
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise SparsexpertError("The API key goes into a header, so it must be printable ASCII; choose another.")
    with as_user_error(f"--host {settings.host} is not an address", "give one of this machine's, such as 127.0.0.1"):
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
    ip = ipaddress.ip_address(address[0])
    if not (ip.is_loopback or key):
        raise SparsexpertError(f"Other machines can reach --host {settings.host}; set --api-key or ${KEY_VARIABLE}.")
    with as_user_error(f"Port {settings.port} of {settings.host} cannot be used", "choose another --port or --host"):
        bound = socket.create_server(address, family=family)
    name = f"[{ip}]" if ip.version == 6 else str(ip)
    hosts = frozenset({"localhost", "127.0.0.1", "[::1]", name, settings.host.lower()}) if ip.is_loopback else None
    return bound, Access(key, hosts), f"http://{name}:{bound.getsockname()[1]}"
