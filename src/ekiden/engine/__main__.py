"""An engine process. It lives until its standard input closes, so it cannot outlive its parent."""

import logging
import os
import sys
import threading

import msgspec

from ekiden.engine.launch import Launch, Launched
from ekiden.errors import EkidenError
from ekiden.ipc.child_process import die_with_parent, take_output


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    launch = msgspec.json.decode(line, type=Launch)
    die_with_parent()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {launch.name}: %(message)s", datefmt="%X"
    )
    to_parent = take_output()
    answered = False

    def answer(launched: Launched) -> None:
        nonlocal answered
        answered = True
        os.write(to_parent, b"\n" + msgspec.json.encode(launched) + b"\n")

    from ekiden.engine.startup import run  # slow, so only once the parent is being watched

    try:
        run(launch, answer)
    except EkidenError as error:
        if answered:  # the parent reads one answer only
            logging.error("The engine has failed: %s", error)
        else:
            answer(Launched(port=0, error=str(error)))
        os._exit(1)
    except BaseException:
        logging.exception("The engine has failed.")
        os._exit(1)
    os._exit(0)  # without waiting for the compute thread's step


def _exit_with_parent() -> None:
    while os.read(0, 4096):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
