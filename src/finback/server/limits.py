"""The limits on one request. Each is well above real use, and docs/serving.md lists them."""

BODY_BYTES = 16 << 20
NESTING = 64
MESSAGES = 16384
EMBEDDED_TEXTS = 8192
CHOICES = 128  # n
STOP_STRINGS = 64
STOP_LENGTH = 1024
LOGPROBS = 64
TOKEN_LIST = 4096  # in logit_bias and in stop_token_ids
STALL_SECONDS = 300  # how long a client may stall in sending its body or reading its reply
TOKENIZED = 1 << 18  # tokens of a text for /tokenize, or twice the context if that is more
WAITING_FOR_A_LOAD = 256  # requests, for each model
STORED_RESPONSES = 64 << 20  # bytes, for each API key
LARGE_BODY = 32 << 10  # bytes; larger requests are parsed and prepared one at a time
