"""What one client may ask of the server. The engine's own limits are in `serve.request`."""

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000  # arrays and objects in a body
MAX_JSON_STRINGS = 200_000  # with the keys of objects
MAX_JSON_VALUES = 200_000  # in a field other than a prompt of token ids

MAX_N = 128
MAX_CHOICES = 2048  # prompts times n
MAX_JOB_TOKENS = 2**24  # prompt tokens times n: each choice has its own copy
MAX_KEPT_LOGPROBS = 2**22  # that a reply may hold at once; about a gigabyte
MAX_ECHOED_TOKENS = 2**21  # prompt tokens times n
MAX_CHARS_PER_TOKEN = 32  # a longer text than this allows is refused without being tokenized
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_RID_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_REGEX_CHARS = 8192
MAX_CONVERTED_LENGTH = 2**20  # characters for /tokenize, and ids for /detokenize

CLIENT_TIMEOUT_S = 60.0  # to send a body, or to take what has been written
IDLE_TIMEOUT_S = 120.0  # to send a request's headers; longer than proxies keep a connection
