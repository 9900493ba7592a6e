"""What the fork server imports once, so that no rank has to."""

import gc

import pytest  # noqa: F401
import scipy.optimize  # noqa: F401
import torch._dynamo
import torch.distributed.run  # noqa: F401

import fastkl.federated  # noqa: F401
import tests.comm.ranks  # noqa: F401

# A collection in a rank would otherwise copy every page that holds an object.
gc.freeze()
