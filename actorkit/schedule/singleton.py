"""A supervised task of which a cluster runs only one."""

from collections.abc import Awaitable, Callable

from anyio.abc import TaskStatus

from supervisors.lowlevel import child_path

from ..actors import Child, Parent
from ..core import runtime_of
from ..durable import cluster_of


async def start_alone(parent: Parent, name: str, work: Callable[..., Awaitable[None]]) -> Child:
    """A permanent task. In a cluster it runs on one of the nodes that start it."""
    branch = parent._supervisor_node()
    path, cluster = child_path(branch, name, ""), cluster_of(runtime_of(branch))

    async def run(*, task_status: TaskStatus[None]) -> None:
        await (
            work(task_status=task_status)
            if cluster is None
            else cluster.alone(path, work, task_status)
        )

    return await parent.start(run, name=name, restart="permanent")
