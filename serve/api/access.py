"""Who may use the server: the holders of its keys, and no web page that happens to be open."""

import hmac
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from serve.api.errors import ApiError

Headers = Mapping[str, str]

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/metrics"})


class Address(NamedTuple):
    host: str
    port: int | None


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()  # in lower case
    listener: Address = Address("0.0.0.0", None)  # noqa: RUF009 (it is immutable)

    def check(self, path: str, headers: Headers) -> None:
        if _presents(headers, self.api_key) or _presents(headers, self.admin_key):
            return  # a page that knows a key was given it
        if self.api_key and path not in OPEN_PATHS:
            raise ApiError(401, "send the server's API key as a Bearer token")
        if path != "/health" and (self._may_be_rebound(headers) or self._is_cross_origin(headers)):
            remedy = "name the site or host in --allowed-hosts, or use --api-key"
            raise ApiError(403, f"this request may come from a foreign web page: {remedy}")

    def check_admin(self, headers: Headers) -> None:
        """For what affects other clients. A key that is set counts on loopback too, for proxies."""
        if self.admin_key and not _presents(headers, self.admin_key):
            status = 403 if _presents(headers, self.api_key) else 401
            raise ApiError(status, "send the server's admin key as a Bearer token")
        if not (self.admin_key or self._is_local):
            raise ApiError(403, "beyond loopback, this needs a server that has --admin-api-key")

    @property
    def _is_local(self) -> bool:
        return ip_address(self.listener.host).is_loopback

    def _may_be_rebound(self, headers: Headers) -> bool:
        """A site can point its own name at this machine, and its pages then count as ours.

        Such a page speaks plain HTTP, and names its origin unless it sends a GET. That still names
        our port in `Host`, where a proxy's client names the proxy's port.
        """
        host, port = _locate("//" + headers.get("Host", ""))
        is_direct = self._is_local and self.listener.port == (port or 80)
        is_plain_page = not headers.get("Origin", "https:").startswith("https:")
        return (is_direct or is_plain_page) and not self._is_own_name(host)

    def _is_own_name(self, host: str) -> bool:
        try:
            ip_address(host)
        except ValueError:
            names = ("localhost", socket.gethostname().lower(), *self.allowed_hosts)
            return host in names or host.endswith(".localhost")
        return True

    def _is_cross_origin(self, headers: Headers) -> bool:
        """Only browsers send these headers, and a page can neither set nor remove them."""
        origin = headers.get("Origin")
        if origin and _locate(origin).host in self.allowed_hosts:
            return False
        if site := headers.get("Sec-Fetch-Site"):
            return site not in ("same-origin", "none")
        return origin is not None and origin.partition("://")[2] != headers.get("Host")


def _presents(headers: Headers, key: str | None) -> bool:
    if not key:
        return False
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")
    return hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given, key)))


def _locate(url: str) -> Address:
    try:
        parts = urlsplit(url)
        return Address(parts.hostname or "", parts.port)
    except ValueError:
        return Address("", None)
