"""One pass over the parameters, on whichever back end suits their device."""

from fastkl.ops.backends import select_backend
from fastkl.ops.table import DTYPES
from fastkl.ops.work import Inbox, Pass, Phase, Settings, Tensors

__all__ = ["DTYPES", "Inbox", "Pass", "Phase", "Settings", "Tensors", "select_backend"]
