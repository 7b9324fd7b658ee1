"""A Piper voice on onnxruntime, in two halves: a clause to frames, and frames to samples."""

import logging
import time
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper
from piper.config import PhonemeType, PiperConfig
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

from ekiden.errors import EkidenError
from ekiden.speech import windows
from ekiden.speech.messages import Chunk, Style, VoiceInfo
from ekiden.speech.windows import Frames, Samples

MAX_PHONEMES = 500  # in one run of the first half, whose attention grows with their square

_NOISE_VALUES = 2**16 + 1  # repeated as needed; a prime, so that no two channels get the same
_WARM_UP = "one two three four five, six seven eight nine."
_COST_MARGIN = 1.2  # windows decode their context too

_phonemizer = cache(EspeakPhonemizer)  # espeak-ng has one state for the whole process


class PiperVoice:
    def __init__(self, path: Path, threads: int) -> None:
        logging.getLogger("piper").setLevel(logging.ERROR)  # or users' text would reach the log
        self._config = _read_config(Path(f"{path}.json"))
        try:
            front, vocoder = _split(onnx.load(path))
            self._front, self._vocoder = _session(front, threads), _session(vocoder, threads)
            self.info = self._measure(path.stem)
        except Exception as error:  # protobuf, onnx and onnxruntime each have their own
            cause = str(error).partition("\n")[0][:200]
            raise EkidenError(f"{path} is not a Piper voice that can be run: {cause}") from None

    def frames(self, chunk: Chunk) -> Frames:
        config, style = self._config, chunk.style
        random = np.random.default_rng([style.seed % 2**64, chunk.offset])
        scales = [config.noise_scale, config.length_scale / style.speed, config.noise_w_scale]
        parts = []
        for sentence in self._phonemes(chunk.text):
            for start in range(0, len(sentence), MAX_PHONEMES):
                ids = phonemes_to_ids(sentence[start : start + MAX_PHONEMES], config.phoneme_id_map)
                values: dict[str, Frames] = {
                    "input": np.array([ids], np.int64),
                    "input_lengths": np.array([len(ids)], np.int64),
                    "scales": np.array(scales, np.float32),
                    "noise": random.standard_normal(_NOISE_VALUES, np.float32),
                }
                parts.append(self._run(self._front, values)[0])
        return np.concatenate(parts, axis=1) if parts else np.empty((0, 0), np.float32)

    def decode(self, frames: Frames) -> Samples:
        name = self._vocoder.get_inputs()[0].name
        return self._run(self._vocoder, {name: np.ascontiguousarray(frames[None])}).reshape(-1)

    def _phonemes(self, text: str) -> list[list[str]]:
        config = self._config
        return _phonemizer().phonemize(config.espeak_voice, text, config.vowel_clusters)

    def _run(self, session: onnxruntime.InferenceSession, values: dict[str, Frames]) -> Samples:
        values["sid"] = np.array([self._config.default_speaker_id], np.int64)
        inputs = {each.name: values[each.name] for each in session.get_inputs()}
        return np.asarray(session.run(None, inputs)[0], np.float32)

    def _measure(self, name: str) -> VoiceInfo:
        chunk = Chunk(Style(name), 0, len(_WARM_UP), text=_WARM_UP)
        frames = self.frames(chunk)
        hop = len(self.decode(frames[:, :8])) // 8
        length = windows.probe_length(windows.MAX_MEASURED_CONTEXT)
        probe = np.take(frames, range(length), axis=1, mode="wrap")
        if (context := windows.ContextProbe(self.decode, probe, hop).least_context()) is None:
            raise EkidenError("its vocoder cannot work in windows.")
        started = time.perf_counter()
        seconds = len(self.decode(self.frames(chunk))) / self._config.sample_rate
        return VoiceInfo(
            sample_rate=self._config.sample_rate,
            hop=hop,
            left=context[0] + 1,  # the probe may have met a quiet moment
            right=context[1] + 1,
            cost=_COST_MARGIN * (time.perf_counter() - started) / seconds,
            english=self._config.espeak_voice.partition("-")[0] == "en",
        )


def _read_config(path: Path) -> PiperConfig:
    try:
        config = PiperConfig.from_dict(msgspec.json.decode(path.read_text("utf-8-sig")))
    except OSError as error:
        raise EkidenError(f"Cannot read the voice's settings, {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, msgspec.DecodeError) as error:
        raise EkidenError(f"{path} does not hold a Piper voice's settings: {error!r}.") from None
    if config.phoneme_type != PhonemeType.ESPEAK:
        raise EkidenError(f"{path}: phoneme_type must be espeak. Choose another voice.")
    return config


def _split(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    graph = model.graph
    vocoder_input = next(
        (node.input[0] for node in graph.node if "dec.conv_pre.weight" in node.input), None
    )
    if vocoder_input is None:
        raise EkidenError("it has no vocoder named dec.")
    _take_noise_as_input(graph)
    graph.value_info.append(
        helper.make_tensor_value_info(vocoder_input, TensorProto.FLOAT, [1, "c", "t"])
    )
    inputs = [each.name for each in graph.input]
    speaker = ["sid"] if "sid" in inputs else []
    extractor = onnx.utils.Extractor(model)
    return (
        extractor.extract_model(inputs, [vocoder_input]),
        extractor.extract_model([vocoder_input, *speaker], [graph.output[0].name]),
    )


def _take_noise_as_input(graph: onnx.GraphProto) -> None:
    """The graph samples its own noise and takes no seed, so no request could be repeated."""
    graph.input.append(helper.make_tensor_value_info("noise", TensorProto.FLOAT, [_NOISE_VALUES]))
    for name, value in (("zero", 0), ("one", 1), ("count", _NOISE_VALUES)):
        graph.initializer.append(
            helper.make_tensor(f"noise/{name}", TensorProto.INT64, [], [value])
        )
    places = [i for i, node in enumerate(graph.node) if node.op_type == "RandomNormalLike"]
    for place in reversed(places):
        like, out = graph.node[place].input[0], graph.node[place].output[0]
        del graph.node[place]
        steps = [
            helper.make_node("Shape", [like], [f"{out}/shape"]),
            helper.make_node("Size", [like], [f"{out}/size"]),
            helper.make_node("Range", ["noise/zero", f"{out}/size", "noise/one"], [f"{out}/all"]),
            helper.make_node("Mod", [f"{out}/all", "noise/count"], [f"{out}/index"]),
            helper.make_node("Gather", ["noise", f"{out}/index"], [f"{out}/flat"]),
            helper.make_node("Reshape", [f"{out}/flat", f"{out}/shape"], [out]),
        ]
        for node in reversed(steps):
            graph.node.insert(place, node)


def _session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it keeps a plan for every length that it has seen
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
