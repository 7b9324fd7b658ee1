"""The entry point of a speech stage's process."""

import logging
import os

from ekiden.ipc.child_process import ParentProcess, die_with_parent, run_child
from ekiden.speech.messages import FromStage, Ready, StageSetup, StageStep, ToStage


def main(parent: ParentProcess[ToStage, FromStage], setup: StageSetup) -> None:
    die_with_parent()
    logging.basicConfig(format="%(asctime)s %(levelname)s speech: %(message)s", datefmt="%X")
    from ekiden.speech.runner import StageRunner, load_voices

    voices = load_voices(setup)
    runner = StageRunner(voices)
    parent.send(Ready(os.getpid(), {name: voice.info for name, voice in voices.items()}))
    while isinstance(step := parent.receive(), StageStep):
        for result in runner.run(step):
            parent.send(result)


if __name__ == "__main__":
    run_child("The stage", ToStage, main)
