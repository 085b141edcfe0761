"""The limits that are not settings. docs/server.md states each."""

# In a body's JSON. Only token ids come in millions, and other values cost far more than their bytes.
MAX_VALUES, MAX_NON_INTEGERS, MAX_FIELDS = 2**22, 2**18, 256
MAX_LOGPROBS = 2**20
MAX_PIXELS = 2**30
MAX_TOOLS, MAX_SPLICES = 128, 256
# Each sample of each prompt pays for these again: listed token ids, and the characters of a name.
MAX_LISTED_IDS = MAX_NAME_LENGTH = 1024
# The bodies held at once, but for the small ones, may add up to this many times `max_body_bytes`.
HELD_BODIES = 16
SMALL_BYTES, LARGE_BYTES = 2**16, 2**22
# A client that sends none of its body, or reads none of its reply, for this long is dropped.
STALL_S: float = 20
