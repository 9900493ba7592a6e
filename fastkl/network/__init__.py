"""A network across institutions: its keys, and its members' folders.

Sites dial one port of a coordinator, over gRPC with mutual TLS. It needs the `network` extra.
"""

from fastkl.network.errors import Disconnected, Refused
from fastkl.network.folders import add_site, create_network, renew_certificate, revoke_site
from fastkl.network.member import Member, load_member
from fastkl.network.status import SiteStatus, Status

__all__ = [
    "Disconnected",
    "Member",
    "Refused",
    "SiteStatus",
    "Status",
    "add_site",
    "create_network",
    "load_member",
    "renew_certificate",
    "revoke_site",
]
