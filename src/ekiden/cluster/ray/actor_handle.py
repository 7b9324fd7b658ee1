"""The placer's handle on one worker's actor."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError, RayTaskError

import ekiden
from ekiden.cluster.ray import actor
from ekiden.cluster.ray.messages import Assignment, Ended, Listening, Plan, Refused, Report
from ekiden.cluster.ray.resources import WorkerResources
from ekiden.errors import EkidenError

PLACE_SECONDS = 30.0
ANSWER_SECONDS = 4.0  # an actor that takes longer to end its engine is frozen or cut off
RETRY_SECONDS = 0.2

ray.cloudpickle.register_pickle_by_value(actor)
_Actor: Any = ray.remote(actor.EkidenWorker)


class ActorHandle:
    def __init__(
        self, name: str, plan: Plan, needs: WorkerResources, report: Callable[[Report], None]
    ) -> None:
        options = needs.confine(plan.workers[name])
        self._assignment = Assignment(name, plan.model, options, plan.cluster_key, needs)
        self._name = name
        self._needs = needs
        self._report = report
        self._actor = self._make_actor()
        self._task: asyncio.Task[None] | None = None

    def start(self, group: asyncio.TaskGroup) -> None:
        # A task that is still waiting on the actor means that Ray has seen nothing wrong.
        unnoticed = self._task is not None and self._task.cancel()
        self._task = group.create_task(self._run(unnoticed))

    async def stop(self) -> None:
        if self._task is not None and self._task.cancel():
            await self._answers(self._actor.stop)
        ray.kill(self._actor)

    def _make_actor(self) -> Any:
        return _Actor.options(
            num_cpus=self._needs.cpus,
            num_gpus=self._needs.gpus,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
        ).remote()

    async def _run(self, unnoticed: bool) -> None:
        if unnoticed and not await self._answers(self._actor.kill):
            self._move()
        try:
            address = await self._start()
        except EkidenError as error:
            self._report(Refused(self._name, str(error)))
            return
        self._report(Listening(self._name, address))
        try:
            how = await self._actor.ended.remote()
        except RayError:
            how = "was lost with its actor"
        self._report(Ended(self._name, how))

    async def _start(self) -> str:
        host, version = await self._survey()
        if version is None:
            problem = "Ekiden is not installed. Install it for the Python that runs Ray there."
        elif version != ekiden.__version__:
            problem = f"Ekiden is at {version}. Install {ekiden.__version__}, as on this host."
        else:
            try:
                address: str = await self._actor.start.remote(msgspec.json.encode(self._assignment))
                return address
            except RayTaskError as error:
                cause = error.cause
                problem = str(cause) if isinstance(cause, EkidenError) else repr(cause)
            except RayError:
                raise EkidenError(f"{self._name} was lost with its actor on {host}.") from None
        self._move()
        raise EkidenError(f"{self._name} cannot start on the Ray node {host}: {problem}")

    async def _survey(self) -> tuple[str, str | None]:
        """Wait for Ray to place the actor, or to restart it."""
        deadline = time.monotonic() + PLACE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            try:
                host, version = await asyncio.wait_for(self._actor.survey.remote(), left)
                return host, version
            except ActorDiedError as error:
                self._move()
                reason = " ".join(str(error).split())
                raise EkidenError(f"Ray cannot run {self._name}: {reason}") from None
            except (ActorUnavailableError, TimeoutError):
                await asyncio.sleep(RETRY_SECONDS)
        raise EkidenError(
            f"Ray has not placed {self._name} in {PLACE_SECONDS:g} s. It needs a node that "
            f"answers and has {self._needs} free: see `ray status`, or lower --threads."
        )

    def _move(self) -> None:
        """Have Ray place a new actor, since it restarts only those that it has seen die."""
        ray.kill(self._actor)
        self._actor = self._make_actor()

    async def _answers(self, method: Any) -> bool:
        with suppress(RayError, TimeoutError):
            await asyncio.wait_for(method.remote(), ANSWER_SECONDS)
            return True
        return False
