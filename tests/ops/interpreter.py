"""Spares Triton's interpreter work that changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


@functools.cache
def speed_up():
    _patch_once_per_launch()
    _look_up_dtypes_once()
    # It works out whether each integer operation overflows, and outside debug mode never looks.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_per_launch():
    """It patches the whole language anew whenever a kernel calls a function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _look_up_dtypes_once():
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered
