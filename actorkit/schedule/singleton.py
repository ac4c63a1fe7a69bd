"""Starts the supervised task of a job or a heartbeat. In a cluster, only one node runs the task."""

from collections.abc import Awaitable, Callable
from functools import partial

from supervisors.lowlevel import child_path
from supervisors.utils import check_name

from ..actors import Child, Parent
from ..core import Runtime, runtime_of
from ..durable import cluster_of


def locate_child(parent: Parent, name: str) -> tuple[str, Runtime]:
    """Check the arguments, and return the path and the runtime that the task will have."""
    if not isinstance(parent, Parent):
        raise TypeError(f"the first argument is a system, a supervisor or an actor, not {parent!r}")
    check_name(name)
    node = parent._actorkit_supervisor()
    return child_path(node, name, ""), runtime_of(node)


async def start_singleton(parent: Parent, name: str, work: Callable[..., Awaitable[None]]) -> Child:
    path, runtime = locate_child(parent, name)
    if (cluster := cluster_of(runtime)) is not None:
        work = partial(cluster.run_singleton, path, work)
    return await parent.start(work, name=name, restart="permanent")
