"""Lets Lightning clip gradients under mixed precision."""

import sys


class SupportsAmpScaling:
    """The value of torch's `_step_supports_amp_scaling`, which its two readers take differently.

    GradScaler must find it true, or it would skip a step that overflowed, and the client would
    miss a round. Lightning takes true to mean that gradients can't be unscaled before the step,
    and refuses to clip them. They can be, so Lightning alone finds it false.
    """

    def __get__(self, optimizer: object, owner: type) -> bool:
        return sys._getframe(1).f_code.co_name != "_optimizer_handles_unscaling"
