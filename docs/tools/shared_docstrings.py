"""A griffe extension for the docstrings that are completed only when fastkl is imported."""

import griffe

DECORATOR = "fastkl.optim.engine.docstrings.shared"


class SharedDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls, **_):
        if any(decorator.callable_path == DECORATOR for decorator in cls.decorators):
            cls.docstring.value = griffe.dynamic_import(cls.path).__doc__
