"""The entry point of an engine process."""

import logging

from ekiden.engine.launch import Launch, Launched
from ekiden.ipc.child_process import ParentProcess, die_with_parent, run_child


def main(parent: ParentProcess[Launch, Launched], launch: Launch) -> None:
    die_with_parent()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {launch.name}: %(message)s", datefmt="%X"
    )
    from ekiden.engine.startup import run  # slow, so only once the parent is being watched

    run(launch, parent.send)


if __name__ == "__main__":
    run_child("The engine", Launch, main)
