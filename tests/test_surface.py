"""The public names and their arguments. Programs rely on them, so surface.txt may only grow."""

import inspect
from pathlib import Path

import foveal
import foveal.errors
import foveal.types

ROOT = Path(__file__).parents[1]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return found.replace(parameters=bare, return_annotation=found.empty)


def described(name, thing):
    if inspect.ismodule(thing):
        for key in thing.__all__:
            yield from described(f"{name}.{key}", getattr(thing, key))
    elif not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
    elif issubclass(thing, Exception) or thing is foveal.nn.TreeMemory:
        yield name
    else:
        yield f"{name}{signature(thing)}"
    for key in dir(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, key)
        if (
            not key.startswith("_")
            and inspect.isroutine(member)
            and str(getattr(member, "__module__", "")).startswith("foveal")
        ):
            yield f"{name}.{key}{signature(member)}"


def surface():
    return [line for module in (foveal, foveal.errors, foveal.types) for line in described(module.__name__, module)]


def test_the_public_surface_is_the_recorded_one():
    assert surface() == (ROOT / "tests" / "surface.txt").read_text(encoding="utf-8").splitlines()
