"""The ways in which a connection ends."""

from fastkl.comm.errors import PeerError


class Refused(PeerError):
    """A member may not take part, for the reason in the message. Trying again will not help.

    Args:
        message: The cause.
        rank: The site that is refused, if it is not this one.
    """


class Disconnected(PeerError):
    """The connection to the coordinator has ended, and the site may connect again.

    Args:
        message: What ended it.
        rank: The site whose connection it was, if it is not this one.
    """


class ProtocolError(Exception):
    """The other end has sent what no fastkl sends. The text describes it, as a noun phrase."""
