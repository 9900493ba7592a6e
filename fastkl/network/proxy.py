"""The HTTP proxy through which a site may have to dial."""

import base64
import dataclasses
import re
from urllib.parse import unquote_to_bytes

# All before the last @ is the user and the password, so these need no percent-encoding but for %.
_URL = re.compile(
    r"http://(?:(.+)@)?(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::([0-9]{1,5}))?/?", re.IGNORECASE | re.ASCII
)
_REFUSALS = {
    401: "it does not accept the user and password",
    403: "it does not allow this host or port",
    407: "it needs a valid user and password, by Basic authentication",
}


@dataclasses.dataclass(frozen=True)
class Proxy:
    """Its host and port, and the value of the header Proxy-Authorization, if it needs one."""

    address: str
    authorization: str = dataclasses.field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """No error repeats the URL, which may hold a password."""
        found = _URL.fullmatch(url)
        if found is None or not 0 < (port := int(found[3] or 80)) < 2**16:
            raise ValueError("the proxy must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")
        if found[1] is None:
            return cls(f"{found[2]}:{port}", "")
        user, _, password = found[1].encode(errors="surrogateescape").partition(b":")
        token = base64.b64encode(unquote_to_bytes(user + b":" + password)).decode()
        return cls(f"{found[2]}:{port}", f"Basic {token}")


def refusal(status: int) -> str | None:
    """What a proxy means by this answer to CONNECT, or None if a later attempt may succeed."""
    if status in (408, 429) or status >= 500:
        return None
    return _REFUSALS.get(status, "it must allow CONNECT to this host and port")
