"""A stage process. It lives until its standard input closes, so it cannot outlive its parent."""

import logging
import os
import queue
import threading

from ekiden.errors import EkidenError
from ekiden.ipc.child_process import die_with_parent, take_output
from ekiden.speech import messages
from ekiden.speech.messages import FromStage, Ready, StageSetup, StageStep, ToStage, Unable


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s speech: %(message)s", datefmt="%X")
    die_with_parent()
    to_parent = os.fdopen(take_output(), "wb")
    to_parent.write(b"\n" + messages.GREETING)
    inbox: queue.Queue[ToStage] = queue.Queue(1)  # the parent awaits each answer
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()

    def answer(message: FromStage) -> None:
        to_parent.write(messages.encode(message))
        to_parent.flush()

    from ekiden.speech.runner import StageRunner, load_voices

    setup = inbox.get()
    assert isinstance(setup, StageSetup)
    try:
        voices = load_voices(setup)
    except EkidenError as error:
        answer(Unable(str(error)))
        return
    runner = StageRunner(voices)
    answer(Ready(os.getpid(), {name: voice.info for name, voice in voices.items()}))
    while isinstance(step := inbox.get(), StageStep):
        for result in runner.run(step):
            answer(result)


def _listen(inbox: queue.Queue[ToStage]) -> None:
    try:
        with open(0, "rb") as parent:
            while header := parent.read(messages.HEADER_BYTES):
                inbox.put(messages.decode_to_stage(parent.read(messages.body_size(header))))
    except Exception:
        logging.exception("The stage cannot read its parent's message.")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:
        pass
    except BaseException:
        logging.exception("The stage has failed.")
        os._exit(1)
    os._exit(0)
