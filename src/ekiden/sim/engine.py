"""One life of an engine: a real core, with virtual compute and a virtual connector."""

from functools import partial

from ekiden.core.context import Config
from ekiden.core.core import Core
from ekiden.protocol.events import Cancel, Event, Received, Send, Settled, StepDone, Stuck, Transfer
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.steps import Step
from ekiden.sim.audit import Audit
from ekiden.sim.model import DigestModel
from ekiden.sim.network import LATE_SECONDS, End, Network
from ekiden.sim.world import BrokenPromiseError, Process

SCRIBBLE = -13


class Engine(Process):
    def __init__(self, network: Network, config: Config, engines: dict[str, "Engine"]) -> None:
        super().__init__(network.world, config.address, network.rates.drift)
        self.core = Core(config)
        self.audit = Audit(self.core, config)
        self.model = DigestModel(config.layout, config.pool_blocks)
        self.links: dict[str, End] = {}
        self.info = EngineInfo(
            config.boot,
            0,
            config.fingerprint,
            config.vocab_size,
            config.max_model_len,
            self.core.cache_tokens,
        )
        self._network = network
        self._engines = engines
        self._cancelled: set[int] = set()

    def kill(self) -> None:
        self.alive = False
        for end in self.links.values():
            end.close()
        self.record()

    def record(self) -> None:
        status, counts = self.core.status(), self.world.counts
        counts["preemption"] += status.preemptions
        counts.update({f"hand-off {outcome}": n for outcome, n in status.handoffs.items()})
        counts.update({f"lease {cause}": n for cause, n in status.leases_ended.items()})

    def tell(self, event: Event | None = None) -> None:
        now = self.clock
        if event is not None:
            self.world.note(self.name, event)
            if isinstance(event, Received):
                self.audit.received(event.link, event.message)
            self.core.handle(event, now)
        for command in self.core.plan(now):
            match command:
                case Send():
                    self._send(command)
                case Step():
                    self._start_step(command)
                case Transfer():
                    self._start_transfer(command)
                case Cancel(op):
                    self._cancelled.add(op)
        self.audit.check_blocks()
        self.wake_at(self.core.next_deadline(), self.tell)

    def _send(self, send: Send) -> None:
        self.audit.sent(send.link, send.message)
        if end := self.links.get(send.link):
            end.send(send.message)
        elif send.link in self._engines:
            self._network.post(self, send.link, self._engines.__getitem__, send.message)
        else:
            raise BrokenPromiseError(f"{self.name} connected to a stranger: {send}")

    def _start_step(self, step: Step) -> None:
        self.world.note(self.name, step)
        written = list(self.model.written_by(step))
        copied = dict.fromkeys((copy.group, copy.target) for copy in (*step.before, *step.after))
        self.audit.begin_writing("a step", written + [b for b in copied if b not in written])

        def finish() -> None:
            self.audit.end_writing("a step")
            self.tell(StepDone(self.model.run(step)))

        self.later(self.world.random.uniform(0.002, 0.03), finish)

    def _start_transfer(self, transfer: Transfer) -> None:
        self.world.note(self.name, transfer)
        pieces = [
            (span.group, remote, local)
            for span in transfer.spans
            for remote, local in zip(span.remote, span.local, strict=True)
        ]
        self.audit.begin_writing(f"transfer {transfer.op}", [(g, local) for g, _, local in pieces])
        self.world.random.shuffle(pieces)
        self.later(self._network.latency(), partial(self._copy, transfer, pieces))

    def _copy(
        self, transfer: Transfer, pieces: list[tuple[int, int, int]], ok: bool = True
    ) -> None:
        """Copy one piece from whatever lives at the peer's address now."""
        world, rates = self.world, self._network.rates
        peer, cancelled = self._engines[transfer.endpoint.decode()], transfer.op in self._cancelled
        if not pieces or not peer.alive or (cancelled and not rates.late_writes):
            self.audit.end_writing(f"transfer {transfer.op}")
            self.tell(Settled(transfer.op, ok and not pieces))
        elif peer.frozen or self._network.wait(self.name, peer.name):
            self.later(0.05, partial(self._copy, transfer, pieces, ok))
        elif ok and world.strikes("failed transfer", rates.transfer):
            group, _, local = pieces[-1]
            self.model.pools[group][local][0] = SCRIBBLE
            if rates.late_writes:
                self.later(
                    world.random.random() * LATE_SECONDS,
                    partial(self._copy, transfer, pieces, False),
                )
                self.tell(Stuck(transfer.op))
            else:
                self._copy(transfer, [], False)
        else:
            group, remote, local = pieces.pop()
            if cancelled:
                world.fault("late write")
            source = peer.model.pools[group]
            self.model.pools[group][local] = source[remote % len(source)].copy()
            self.later(self._network.latency() / 2, partial(self._copy, transfer, pieces, ok))
