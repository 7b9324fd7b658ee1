"""Tiny codecs, a stage that runs in the test's own process, and audio read back as numbers."""

import io
from collections import defaultdict

import numpy as np

from ekiden.speech.events import Append, Closed, Lost, Open, Play, Read
from ekiden.speech.messages import Ready, StageStep
from ekiden.speech.runner import StageRunner
from ekiden.speech.scheduler import StageScheduler
from tests.support.servers import wait_for

VOICE = "en_US-ljspeech-medium"
OTHER_VOICE = "en_US-john-medium"


def build_codec(kind, folder, codebook_size=64):
    """Stock initialisation makes a decoder that ignores its codes, so every weight is redrawn."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "mimi":
        config = transformers.MimiConfig(
            **dict.fromkeys(("hidden_size", "intermediate_size", "upsample_groups"), 32),
            **dict.fromkeys(("codebook_dim", "vector_quantization_hidden_dimension"), 16),
            **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2),
            num_filters=2,
            num_quantizers=4,
            codebook_size=codebook_size,
            sliding_window=8,
            layer_scale_initial_scale=0.5,
        )
    else:
        config = transformers.DacConfig(
            encoder_hidden_size=2,
            decoder_hidden_size=32,
            downsampling_ratios=[2, 4, 5, 8],  # an odd ratio leaves each call 8 samples short
            n_codebooks=4,
            codebook_size=codebook_size,
            sampling_rate=24_000,
        )
    model = transformers.AutoModel.from_config(config).eval()
    layers = (torch.nn.Conv1d, torch.nn.ConvTranspose1d, torch.nn.Linear)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, layers):
                module.weight.normal_(0, 0.7 / module.weight[0].numel() ** 0.5)
            elif isinstance(module, torch.nn.Embedding):
                module.weight.normal_()
            elif hasattr(module, "embed_sum"):
                module.embed_sum.normal_()
    model.save_pretrained(folder)
    return model


def decode_whole(model, frames):
    """The reference: transformers, in one call."""
    import torch

    with torch.no_grad():
        codes = torch.tensor(np.array(frames).T[None])
        return model.decode(audio_codes=codes).audio_values.reshape(-1).numpy()


def read_audio(data, rate=24_000):
    """A file in any format, as samples."""
    import av

    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(io.BytesIO(data)) as file:
        frames = [out for frame in (*file.decode(), None) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def read_pcm(data):
    return np.frombuffer(data, "<i2") / 32768


class StageHarness:
    """The real scheduler and the real runner, joined by calls, on a clock that the test moves."""

    def __init__(self, pipeline, voices, timeout_seconds=5):
        self.scheduler = StageScheduler(pipeline, timeout_seconds)
        self.now = 1.0
        self.steps = []
        self.closed = {}  # the error or None, by stream
        self.deaf = set()  # streams whose listeners read nothing
        self.others = []
        self._voices = voices
        self._samples = defaultdict(bytes)
        self._results = iter(())
        self.start()

    def start(self):
        self._runner = StageRunner(self._voices)
        self.tell(Ready(1, {name: voice.info for name, voice in self._voices.items()}))

    def tell(self, *events):
        for event in events:
            self.scheduler.handle(event, self.now)
            if isinstance(event, Lost):
                self._results = iter(())
        for command in self.scheduler.plan(self.now):
            match command:
                case StageStep():
                    self.steps.append(command)
                    self._results = self._runner.run(command)
                case Play(name, samples):
                    assert name not in self.closed
                    self._samples[name] += samples
                    if name not in self.deaf:
                        self.tell(Read(name))
                case Closed(name, error):
                    assert name not in self.closed
                    self.closed[name] = error
                case _:
                    self.others.append(command)

    def speak(self, name, chunks, **how):
        self.tell(Open(name, chunks[0].style.voice, **how), *(Append(name, c) for c in chunks))

    def advance(self):
        """Deliver the runner's next message, if it has one."""
        if (result := next(self._results, None)) is not None:
            self.tell(result)
        return result is not None

    def run(self):
        while self.advance():
            pass

    def wait(self, seconds):
        self.now += seconds
        self.tell()

    def audio(self, name):
        return np.frombuffer(self._samples[name], np.float32)

    def assert_empty(self):
        self.run()
        assert not self.scheduler.streams
        assert not self.scheduler.held
        assert self.scheduler.next_deadline() is None


def stage_of(server):
    return server.status()["stages"][0]


def wait_silent(server):
    """Assert that soon no slot, stream, block or lease is held."""

    def silent():
        stage = stage_of(server)
        return stage["healthy"] and not stage["streams"] and not stage["slots"]["held"]

    wait_for(silent, server.status)
    server.wait_idle()
