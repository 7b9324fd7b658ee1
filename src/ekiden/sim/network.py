"""Links that keep order or break, and messages between engines that promise nothing."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ekiden.protocol.events import Disconnected, Received
from ekiden.protocol.messages import Message
from ekiden.sim.scenario import Rates
from ekiden.sim.world import Action, World

LATE_SECONDS = 0.6


class Host(Protocol):
    name: str
    alive: bool

    @property
    def frozen(self) -> bool: ...

    def do(self, action: Action) -> None: ...

    def tell(self, event: Received | Disconnected) -> None: ...


class Network:
    def __init__(self, world: World, rates: Rates) -> None:
        self.world = world
        self.rates = rates
        self._cut_until: dict[tuple[str, ...], float] = {}

    def partition(self, one: str, other: str, seconds: float) -> None:
        self._cut_until[one, other] = self._cut_until[other, one] = self.world.now + seconds

    def wait(self, one: str, other: str) -> float:
        """How long until the two can reach each other."""
        return max(self._cut_until.get((one, other), 0) - self.world.now, 0)

    def latency(self) -> float:
        late = self.world.strikes("late message", self.rates.late)
        return self.world.random.random() * (LATE_SECONDS if late else 0.004)

    def copies(self) -> int:
        return 2 if self.world.strikes("repeated message", self.rates.repeated) else 1

    def post(
        self, sender: Host, address: str, find: Callable[[str], Host], message: Message
    ) -> None:
        """Deliver to whoever lives at `address` by then: never, once or twice, in any order."""

        def arrive() -> None:
            host = find(address)
            if host.alive:
                host.do(partial(host.tell, Received(sender.name, message)))
            else:
                sender.do(partial(sender.tell, Disconnected(address)))

        if self.wait(sender.name, address) or self.world.strikes("lost message", self.rates.lost):
            return
        for _ in range(self.copies()):
            self.world.after(self.latency(), arrive)


class End:
    """One end of a link. Its host knows the link by `name`, and hears of a break only later."""

    other: "End"

    def __init__(self, network: Network, host: Host, name: str) -> None:
        self.name = name
        self.open = True
        self._network = network
        self._host = host
        self._last_arrival = 0.0

    def send(self, message: Message) -> None:
        for _ in range(self._network.copies() if self.open else 0):
            self._deliver(Received(self.other.name, message))

    def close(self) -> None:
        if self.open:
            self.open = False
            self._deliver(Disconnected(self.other.name))

    def reset(self) -> None:
        """Break the link here, losing whatever was on its way to us."""
        if self.open:
            self.close()
            self._host.do(partial(self._host.tell, Disconnected(self.name)))

    def _deliver(self, event: Received | Disconnected) -> None:
        network, host = self._network, self.other._host
        seconds = network.wait(self._host.name, host.name) + network.latency()
        self._last_arrival = max(self._last_arrival, network.world.now + seconds)
        network.world.at(self._last_arrival, partial(host.do, partial(self.other._arrive, event)))

    def _arrive(self, event: Received | Disconnected) -> None:
        if self.open:
            self.open = isinstance(event, Received)
            self._host.tell(event)


def connect(network: Network, router: Host, engine: Host, name: str) -> tuple[End, End]:
    """The router's end and the engine's. The engine knows each link by a fresh `name`."""
    near, far = End(network, router, engine.name), End(network, engine, name)
    near.other, far.other = far, near
    return near, far
