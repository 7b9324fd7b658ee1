"""The bounds on one request. docs/api.md states each of them."""

MAX_HEADER_BYTES = 64 * 2**10
MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_SECONDS = 60
MAX_JSON_DEPTH = 64
MAX_PROMPTS = 256
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 1024
MAX_LOGPROBS = 20
MAX_SALT_CHARACTERS = 1024
MAX_SPEECH_CHARACTERS = 4096
MAX_WHOLE_AUDIO_SECONDS = 1200  # of a spoken chat answer that is not streamed
MAX_ECHOED_ENTRIES = 2**20  # prompt tokens times n times (logprobs + 1)
