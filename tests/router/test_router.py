"""The router's choices. The simulator checks its failovers against real cores."""

from msgspec.structs import replace

from ekiden.protocol.events import Disconnected, Received, Send, Warn
from ekiden.protocol.messages import Abort, Draining, Offer, Pong, Reserved, Submit
from ekiden.protocol.requests import Export, Failed, Output
from ekiden.protocol.status import EngineInfo, EngineStatus
from ekiden.protocol.tickets import UNREADABLE, Fingerprint
from ekiden.router.events import Connected, Deliver, Hangup, Pause, Start, Stop
from ekiden.router.router import FAIL_AFTER_CRASHES, Router, RouterConfig
from tests.support.core_harness import generate, prompt

INFO = EngineInfo("boot", 1, Fingerprint("weights", "float32", 16, "layout"), 32, 4096, 4096)


class Desk:
    def __init__(self, *workers):
        self.router = Router(RouterConfig(min_remote_prefill_tokens=8, worker_timeout_seconds=5))
        self.now = 0.0
        self.commands = []
        for name in workers:
            self.connect(name)

    def connect(self, name, info=INFO):
        self.tell(Connected(name, "prefill" if name.startswith("P") else "decode", info))

    def tell(self, *events):
        for event in events:
            self.router.handle(event, self.now)
        self.commands += self.router.plan(self.now)

    def wait(self, seconds, answering=()):
        for _ in range(seconds):
            self.now += 1
            self.tell(*(Received(name, Pong(0, EngineStatus())) for name in answering))

    def sent(self, kind=Submit):
        return [c for c in self.commands if isinstance(c, Send) and isinstance(c.message, kind)]

    def delivered(self):
        return [command.message for command in self.commands if isinstance(command, Deliver)]

    def start(self, name, tokens=None, **fields):
        self.tell(Start(generate(name, tokens or prompt(64), **fields)))
        return self.sent()[-1]

    def reserve(self, send):
        self.tell(Received(send.link, Reserved(send.message.request.id)))
        return self.sent()[-1]

    def write(self, send, token, position=0, finish=None):
        output = Output(send.message.request.id, 0, position, (token,), finish=finish)
        self.tell(Received(send.link, output))


def test_the_prefill_starts_only_once_the_decoder_has_reserved_room():
    desk = Desk("P", "D")
    decode = desk.start("a")
    assert (decode.link, decode.message.remote_from, len(desk.sent())) == ("D", 8, 1)
    export = desk.reserve(decode)
    assert (export.link, export.message.request.goal) == ("P", Export(in_parts=True))


def test_a_prompt_follows_its_prefix_until_that_worker_is_much_busier():
    desk = Desk("D1", "D2")
    first = desk.start("first", prompt(200))
    desk.write(first, 1, finish="stop")
    links = [desk.start(str(i), prompt(200) + prompt(5, i)).link for i in range(3)]
    assert links == ["D1", "D1", "D2"]


def test_unrelated_prompts_spread_over_prefillers_and_decoders():
    desk = Desk("P1", "P2", "D1", "D2")
    decodes = [desk.start(str(variant), prompt(64, variant)) for variant in range(4)]
    assert [send.link for send in decodes] == ["D1", "D2", "D1", "D2"]
    assert [desk.reserve(send).link for send in decodes] == ["P1", "P2", "P1", "P2"]


def test_a_lost_prefiller_gives_way_to_another_and_then_to_the_decoder():
    desk = Desk("P1", "P2", "D")
    desk.reserve(desk.start("a"))
    desk.tell(Disconnected("P1"))
    assert desk.sent()[-1].link == "P2"
    desk.tell(Disconnected("P2"))
    assert [(send.link, send.message.ticket) for send in desk.sent(Offer)] == [("D", None)]


def test_with_no_decoder_left_a_prefiller_continues_the_answer():
    desk = Desk("P", "D")
    first = desk.start("a")
    desk.write(first, 7)
    desk.tell(Disconnected("D"))
    second = desk.sent()[-1]
    assert (second.link, second.message.remote_from) == ("P", None)
    assert second.message.request.goal == replace(first.message.request.goal, output=(7,))


def test_a_silent_worker_is_dropped_but_our_own_pause_condemns_nobody():
    desk = Desk("D1", "D2")
    desk.now += 1000
    desk.tell()
    desk.wait(6, answering=["D2"])
    assert [command for command in desk.commands if isinstance(command, Hangup)] == [Hangup("D1")]


def test_a_worker_with_other_weights_neither_starts_nor_continues_an_answer():
    desk = Desk("D1")
    desk.write(desk.start("a"), 7)
    desk.connect("D2", replace(INFO, fingerprint=replace(INFO.fingerprint, weights="other")))
    desk.tell(Disconnected("D1"), Start(generate("b", prompt(9))))
    assert len(desk.sent()) == 1
    desk.connect("D1")
    assert desk.sent()[-1].link == "D1"
    assert "weights" in next(c.text for c in desk.commands if isinstance(c, Warn))


def test_the_first_decoder_and_not_an_earlier_prefiller_decides_the_model():
    desk = Desk()
    desk.connect("P", replace(INFO, fingerprint=replace(INFO.fingerprint, dtype="float16")))
    desk.connect("D")
    send = desk.start("a")
    assert (send.link, send.message.remote_from) == ("D", None)
    assert [c.text.split()[0] for c in desk.commands if isinstance(c, Warn)] == ["P"]


def test_a_failover_passes_over_a_worker_that_is_too_small():
    desk = Desk("D1")
    desk.start("a", max_tokens=100)
    desk.connect("D2", replace(INFO, cache_tokens=163))
    desk.connect("D3", replace(INFO, cache_tokens=164))
    desk.tell(Disconnected("D1"))
    assert desk.sent()[-1].link == "D3"


def test_a_request_that_is_refused_for_a_minute_fails_with_the_workers_reason():
    desk = Desk("D")
    desk.start("a")
    while not desk.delivered():
        desk.wait(1, answering=["D"])
        desk.tell(Received("D", Failed(desk.sent()[-1].message.request.id, "overloaded", "Full.")))
    assert (desk.now, desk.delivered()) == (62, [Failed("a", "overloaded", "Full.")])


def test_a_request_that_kills_workers_fails_and_its_bystanders_do_not():
    desk, poison = Desk("D"), prompt(9, variant=1)
    desk.start("poison", poison)
    for name in ("first", "second"):
        desk.start(name)
    kills = handled = 0
    while batch := desk.sent()[handled:]:
        handled += len(batch)
        if any(send.message.request.prompt == poison for send in batch):
            kills += 1
            desk.tell(Disconnected("D"))
            desk.connect("D")
        else:
            for send in batch:
                desk.write(send, 1, finish="stop")
    assert kills == FAIL_AFTER_CRASHES
    ends = {message.id: type(message) for message in desk.delivered()}
    assert ends == {"poison": Failed, "first": Output, "second": Output}


def test_a_request_waits_a_minute_for_a_worker_and_then_fails():
    desk = Desk()
    desk.tell(Start(generate("a", prompt(9))))
    desk.wait(59)
    assert not desk.delivered()
    desk.wait(2)
    assert [message.cause for message in desk.delivered()] == ["unavailable"]


def test_a_slow_reader_holds_nothing_on_a_worker_and_resumes_where_it_was():
    desk = Desk("D")
    first = desk.start("a")
    desk.write(first, 7)
    desk.tell(Pause("a", True))
    desk.write(first, 8, position=1)  # already on its way
    assert len(desk.sent(Abort)) == len(desk.delivered()) == 1
    desk.tell(Pause("a", False))
    assert desk.sent()[-1].message.request.goal.output == (7,)


def test_a_reader_that_never_returns_gives_up_its_place():
    desk = Desk("D")
    desk.start("a")
    desk.tell(Pause("a", True))
    desk.wait(301, answering=["D"])
    assert not desk.router.jobs


def test_a_draining_worker_gets_no_new_work_while_another_can_take_it():
    desk = Desk("D1", "D2")
    desk.tell(Received("D1", Draining()))
    assert {desk.start(str(i)).link for i in range(3)} == {"D2"}


def test_a_ticket_that_no_worker_was_given_is_still_released():
    desk = Desk()
    desk.tell(Start(generate("a", prompt(9), ticket=UNREADABLE)))
    desk.tell(Connected("D", "decode", INFO), Stop("a"))
    assert [send.message.ticket for send in desk.sent(Offer)] == [UNREADABLE]
