"""The bounds on one request. docs/api.md states each of them."""

MAX_HEADER_BYTES = 64 * 2**10
MAX_HEADER_SECONDS = 10
MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_SECONDS = 60
MAX_JSON_DEPTH = 64
MAX_PROMPTS = 256
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_CALLS = 1024  # in one message of the history
MAX_SCHEMA_DEPTH = 48
MAX_GRAMMAR_CHARACTERS = 2**18  # a schema, a regex, all choices, or all tools' schemas
MAX_OPTIONS = 4096  # strings to choose from
MAX_COMPILE_SECONDS = 2  # of processor time
MAX_COMPILE_BYTES = 256 * 2**20
MAX_COMPILES_AT_ONCE = 4
MAX_TOKENIZED_CHARACTERS = 2**20
MAX_DETOKENIZED_TOKENS = 2**18
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 1024
MAX_LOGPROBS = 20
MAX_SALT_CHARACTERS = 1024
MAX_ECHOED_ENTRIES = 2**20  # prompt tokens times n times (logprobs + 1)
