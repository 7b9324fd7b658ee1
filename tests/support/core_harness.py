"""Real cores wired together by hand, so that a test decides what happens in which order."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

from ekiden.core.context import CoreConfig
from ekiden.core.engine_core import EngineCore
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.protocol.events import Received, Send, Settled, Transfer, Warn
from ekiden.protocol.messages import Offer, Reserved, Submit
from ekiden.protocol.persistent_batch import PersistentBatch
from ekiden.protocol.requests import Export, Exported, Generate, Output, Request, Sampling
from ekiden.protocol.scheduler_output import ReleaseSequence, SchedulerOutput
from ekiden.protocol.tickets import Fingerprint
from ekiden.sim.model import VOCAB_SIZE, DigestModel, answer

KEY = b"the rig's cluster key"
CLIENT = "client"
BLOCK = 4

DENSE = Layout((Group(Kind.FULL, 100),), BLOCK, "digests")
WINDOWED = Layout((Group(Kind.WINDOW, 100, window=6),), BLOCK, "digests")
RECURRENT = Layout((Group(Kind.STATE, 1000),), BLOCK, "digests")
HYBRID = Layout((*DENSE.groups, *WINDOWED.groups, *RECURRENT.groups), BLOCK, "digests")
LAYOUTS = {"dense": DENSE, "windowed": WINDOWED, "recurrent": RECURRENT, "hybrid": HYBRID}


def prompt(length, variant=0):
    return tuple((3 * i + i // 5 + 7 * variant) % VOCAB_SIZE for i in range(length))


def generate(name, tokens, max_tokens=4, sampling=None, ticket=None, cache_salt="", **goal):
    sampling = sampling or Sampling(seed=5, logprobs=0)
    return Request(name, tuple(tokens), Generate(sampling, max_tokens, **goal), cache_salt, ticket)


@dataclass
class Node:
    config: CoreConfig
    core: EngineCore
    model: object
    batch: PersistentBatch
    clock_offset: float = 0.0

    @property
    def status(self):
        return self.core.status()


class CoreHarness:
    """Commands wait in `pending` until `settle` carries out those that are not withheld."""

    def __init__(self, layout=DENSE):
        self.layout = layout
        self.nodes = {}
        self.now = 0.0
        self.pending = []  # (node's name, command)
        self.history = []  # every command, likewise
        self.batches = []  # each step in full, as the model got it
        self.withhold = lambda command: False
        self._boots = 0

    def start(self, name, blocks=64, **settings):
        """Start an engine, in place of any other of this name."""
        self._boots += 1
        layout = self.layout
        config = CoreConfig(
            boot=f"boot-{self._boots}",
            address=name,
            cluster_key=KEY,
            endpoints={"tcp": name.encode()},
            fingerprint=Fingerprint("weights", "int", layout.block_size, layout.digest()),
            layout=layout,
            pool_blocks=blocks if isinstance(blocks, tuple) else (blocks,) * len(layout.groups),
            vocab_size=VOCAB_SIZE,
            max_model_len=1024,
            max_num_seqs=16,
            max_num_batched_tokens=512,
            max_waiting=64,
            prefix_caching=True,
            lease_seconds=30,
            transfer_timeout_seconds=10,
        )
        config = replace(config, **settings)
        self.nodes[name] = Node(
            config, EngineCore(config), self.make_model(config), PersistentBatch(len(layout.groups))
        )
        return self.nodes[name]

    def make_model(self, config):
        return DigestModel(config.layout, config.pool_blocks)

    def tell(self, name, *events):
        node = self.nodes[name]
        for event in events:
            node.core.handle(event, self.now + node.clock_offset)
        for command in node.core.plan(self.now + node.clock_offset):
            self.history.append((name, command))
            if isinstance(command, ReleaseSequence):
                node.batch.release(command.id)
            elif not isinstance(command, Warn) and getattr(command, "link", None) != CLIENT:
                self.pending.append((name, command))

    def send(self, name, *messages):
        """Deliver a client's messages, and let all that follows from them happen."""
        self.tell(name, *(Received(CLIENT, message) for message in messages))
        self.settle()

    def settle(self):
        while item := next((item for item in self.pending if not self.withhold(item[1])), None):
            self.pending.remove(item)
            self.carry_out(*item)

    def hold(self, *kinds):
        """From now on withhold commands and messages of these kinds, and no others."""
        self.withhold = lambda command: isinstance(getattr(command, "message", command), kinds)
        self.settle()

    def take(self, kind):
        """Remove and return the first pending (name, command) of a kind."""
        item = next(i for i in self.pending if isinstance(getattr(i[1], "message", i[1]), kind))
        self.pending.remove(item)
        return item

    def carry_out(self, name, command):
        node = self.nodes[name]
        if isinstance(command, Send):
            self.tell(command.link, Received(name, command.message))
        elif isinstance(command, SchedulerOutput):
            self.tell(name, node.batch.run(command, partial(self.forward, name)))
        elif isinstance(command, Transfer):
            self.copy(name, command)
            self.tell(name, Settled(command.op, True))

    def forward(self, name, batch):
        self.batches.append(deepcopy(batch))
        return self.nodes[name].model.run(batch)

    def copy(self, name, transfer):
        ours, theirs = self.nodes[name].model, self.nodes[transfer.endpoint.decode()].model
        for span in transfer.spans:
            for remote, local in zip(span.remote, span.local, strict=True):
                ours.pools[span.group][local] = theirs.pools[span.group][remote].copy()

    def wait(self, seconds):
        """Let time pass, waking each core only when it has asked to be woken."""
        end = self.now + seconds
        while True:
            alarms = [
                (deadline - node.clock_offset, name)
                for name, node in self.nodes.items()
                if (deadline := node.core.next_deadline()) is not None
            ]
            if not alarms or min(alarms)[0] > end:
                break
            self.now = max(self.now, min(alarms)[0] + 1e-6)
            self.tell(min(alarms)[1])
            self.settle()
        self.now = end

    def seen(self, kind):
        """Every command or message of a kind so far."""
        items = (getattr(command, "message", command) for _, command in self.history)
        return [item for item in items if isinstance(item, kind)]

    def export(self, name, tokens, cache_salt=""):
        label = f"export-{len(self.history)}"
        self.send(name, Submit(Request(label, tuple(tokens), Export(), cache_salt)))
        (exported,) = [message for message in self.seen(Exported) if message.id == label]
        return exported.ticket

    def hand_off(self, request, prefiller="P", decoder="D"):
        """Do as our router does: reserve first, and prefill only if the decoder asks."""
        self.send(decoder, Submit(request, remote_from=0))
        if Reserved(request.id) in self.seen(Reserved):
            ticket = self.export(prefiller, request.prompt, request.cache_salt)
            self.send(decoder, Offer(request.id, ticket))

    def answer(self, request, choice=0):
        """The tokens and log probabilities of a choice that has ended."""
        outputs = [o for o in self.seen(Output) if (o.id, o.choice) == (request.id, choice)]
        assert [bool(o.finish) for o in outputs] == [False] * (len(outputs) - 1) + [True]
        return [t for o in outputs for t in o.tokens], [p for o in outputs for p in o.logprobs]

    def assert_exact(self, *requests):
        for request in requests:
            for choice in request.goal.choices:
                tokens, logprobs = answer(self.layout, request, choice)
                assert self.answer(request, choice) == (tokens, logprobs[len(request.prompt) - 1 :])

    def assert_nothing_held(self):
        for node in self.nodes.values():
            status = node.status
            assert (status.blocks.held, status.leases) == (0, 0)
            assert (status.requests.running, status.requests.waiting) == (0, 0)
            assert status.blocks.free + status.blocks.cached == status.blocks.total
            assert node.core.next_deadline() is None
            assert not node.batch


def pair(layout=DENSE, **settings):
    """A harness with a prefill worker P and a decode worker D."""
    rig = CoreHarness(layout)
    return rig, rig.start("P", **settings), rig.start("D", **settings)
