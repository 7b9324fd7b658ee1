"""An engine process. It lives until its standard input closes, so it cannot outlive its parent."""

import logging
import os
import sys
import threading

import msgspec

from ekiden.engine.launch import Launch, Launched
from ekiden.errors import EkidenError


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    launch = msgspec.json.decode(line, type=Launch)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {launch.name}: %(message)s", datefmt="%X"
    )
    to_parent = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints must not reach the parent as our answer

    def answer(launched: Launched) -> None:
        os.write(to_parent, msgspec.json.encode(launched) + b"\n")

    from ekiden.engine.process import run  # slow, so only once the parent is being watched

    try:
        run(launch, answer)
    except EkidenError as error:
        answer(Launched(error=str(error)))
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
