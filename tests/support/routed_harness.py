"""A real router over real cores, in lock step: every engine runs one step in each round."""

from collections import defaultdict

from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.events import Accepted, Disconnected, Received, Send, Warn
from ekiden.protocol.messages import Draining
from ekiden.protocol.requests import Output
from ekiden.protocol.scheduler_output import SchedulerOutput
from ekiden.router.events import Connected, Deliver, Start
from ekiden.router.router import Router, RouterConfig
from tests.support.core_harness import BLOCK, CLIENT, DENSE, CoreHarness

ROUND_SECONDS = 0.01
COSTS = Costs(step=0.01, token=0.001, sample=0.001, transfer=0.001, byte=1e-6)
ROLES = {"P": "prefill", "D": "decode", "W": "auto"}


class RoutedHarness(CoreHarness):
    """A worker's role is the first letter of its name. Messages and transfers take no time."""

    def __init__(self, layout=DENSE, workers=(), targets=None, handoff_from=None, **settings):
        super().__init__(layout)
        self.router = Router(
            RouterConfig(
                worker_timeout_seconds=5,
                chunk_tokens=BLOCK,
                targets=targets or Targets(),
                min_remote_prefill_tokens=handoff_from,
            )
        )
        self.rounds = 0
        self.delivered = []
        self.token_rounds = defaultdict(list)  # by request and choice
        self.warnings = []
        self._relayed = 0
        self._settings = {"blocks": 512, "costs": COSTS, "max_steps_in_flight": 1} | settings
        self.hold()
        for name in workers:
            self.join(name)

    def hold(self, *kinds):
        super().hold(SchedulerOutput, *kinds)

    def join(self, name, **settings):
        node = self.start(name, **self._settings | settings)
        self.tell(name, Accepted(CLIENT))
        self.route(Connected(name, ROLES[name[0]], node.core.info(0)))
        return node

    def ask(self, *requests):
        self.route(*map(Start, requests))

    def drain(self, name):
        self.tell(name, Received(CLIENT, Draining()))
        self.route()

    def lose(self, name):
        """The router's link to it breaks."""
        self.tell(name, Disconnected(CLIENT))
        self.route(Disconnected(name))

    def route(self, *events):
        """Tell the router, and let every message that follows arrive."""
        while True:
            for event in events:
                self.router.handle(event, self.now)
            for command in self.router.plan(self.now):
                if isinstance(command, Send):
                    self.tell(command.link, Received(CLIENT, command.message))
                elif isinstance(command, Deliver):
                    self._deliver(command.message)
                elif isinstance(command, Warn):
                    self.warnings.append(command.text)
            self.settle()
            new, self._relayed = self.history[self._relayed :], len(self.history)
            events = [Received(n, c.message) for n, c in new if getattr(c, "link", "") == CLIENT]
            if not events:
                return

    def step(self, rounds=1):
        for _ in range(rounds):
            self.rounds += 1
            self.now += ROUND_SECONDS
            for item in [item for item in self.pending if isinstance(item[1], SchedulerOutput)]:
                self.pending.remove(item)
                self.carry_out(*item)
            for name in self.nodes:
                self.tell(name)
            self.route()

    def finish(self):
        for _ in range(20_000):
            if not self.router.requests:
                self.step(2)
                return
            self.step()
        raise AssertionError(f"Still open: {list(self.router.requests)}")

    def seen(self, kind):
        return self.delivered if kind is Output else super().seen(kind)

    def computed(self):
        """The prompt tokens that each worker has computed."""
        return {name: node.status.prompt_tokens.computed for name, node in self.nodes.items()}

    def loaded(self, name):
        return sum(self.nodes[name].status.prompt_tokens.loaded.values())

    def _deliver(self, message):
        assert isinstance(message, Output), message
        self.delivered.append(message)
        self.token_rounds[message.id, message.choice].append(self.rounds)
