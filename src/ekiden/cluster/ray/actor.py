"""The actor. It is sent to its node as code, so that it can say when Ekiden is missing there."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ekiden.cluster.child import Child


class EkidenWorker:
    """It takes nothing when it is made: Ray keeps those arguments in the cluster's tables."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._kills = 0

    async def survey(self) -> tuple[str, str | None]:
        """This node's address, and its version of Ekiden, if it has one."""
        import ray

        host = ray.util.get_node_ip_address()
        try:
            import ekiden

            return host, ekiden.__version__
        except ImportError:
            return host, None

    async def start(self, assignment: bytes) -> str:
        from ekiden.cluster.ray.node import prepare

        await self.kill()
        kills = self._kills
        child = await prepare(assignment)
        if self._kills != kills:
            raise TimeoutError("This start was given up during its download.")
        self._child = child
        return await child.start()

    async def ended(self) -> str:
        # With no child, Ray has restarted this actor since the engine was started.
        return await self._child.ended() if self._child else "was lost with its actor"

    async def kill(self) -> None:
        self._kills += 1
        if self._child is not None:
            await self._child.kill()

    async def stop(self) -> None:
        if self._child is not None:
            await self._child.stop()
