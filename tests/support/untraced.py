"""Export without the tracer, which takes seconds for each file."""

from unittest import mock

from foveal.exporters.checking import native
from foveal.exporters.formats import FORMATS, Format


def without_tracing(graphs=None):
    """A context in which a .pt2 export runs its graph as it stands. The graphs are added to the list `graphs`."""
    graphs = [] if graphs is None else graphs
    eager = Format(lambda graph: graphs.append(graph) or b"a graph", lambda _: lambda given: native(graphs[-1], given))
    return mock.patch.dict(FORMATS, pt2=eager)
