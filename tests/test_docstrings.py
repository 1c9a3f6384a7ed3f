"""Every public class and function says what it is."""

import importlib
import inspect
import pkgutil

import transformer_engine


def public_names():
    found = pkgutil.walk_packages(
        transformer_engine.pytorch.__path__, "transformer_engine.pytorch."
    )
    names = ["transformer_engine.common.recipe", "transformer_engine.pytorch"]
    for name in [*names, *(each.name for each in found if "._" not in each.name)]:
        for key, value in vars(importlib.import_module(name)).items():
            value = inspect.unwrap(value) if callable(value) else value
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and key[0] != "_" and value.__module__.startswith(tuple(names)):
                yield value


def has_docstring(value):
    # A dataclass or a named tuple with none gets its signature instead.
    text = (value.__doc__ or "").strip()
    return bool(text) and not text.startswith(f"{value.__name__}(")


def test_public_names_have_docstrings():
    values = set(public_names())
    assert transformer_engine.pytorch.Linear in values
    assert not sorted(f"{v.__module__}.{v.__name__}" for v in values if not has_docstring(v))
