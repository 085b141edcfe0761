"""What one call of a GPU's operator has to do, and the one formula that turns that into time."""

import math
from typing import Any, NamedTuple

# Products work on tiles of this many rows, and a part of one costs as much as a whole.
TILE_ROWS = 64
# Experts' popularity is taken to be gamma-distributed with this shape; 1 is skewed, infinity even.
ROUTING_EVENNESS = 2


class Work(NamedTuple):
    operations: float
    bytes: float
    depth: float
    """The longest chain of steps that cannot run side by side, which binds when the GPU is not full."""
    shuffled: float
    """Numbers that are moved before or after the arithmetic, so that nothing hides them."""


class Curve(NamedTuple):
    """The constants of one operator on one card. The last two are in bytes' worth of memory time."""

    launch_us: float
    compute_share: float
    bandwidth_share: float
    depth_bytes: float
    shuffle_bytes: float

    def seconds(self, work: Work, operations_per_s: float, bytes_per_s: float) -> Any:
        """A roofline with a rounded corner. For numbers and for arrays alike."""
        compute = work.operations / (operations_per_s * self.compute_share)
        memory = work.bytes / (bytes_per_s * self.bandwidth_share)
        chain = work.depth * self.depth_bytes / bytes_per_s
        fixed = self.launch_us * 1e-6 + work.shuffled * self.shuffle_bytes / bytes_per_s
        return fixed + (compute**3 + memory**3 + chain**3) ** (1 / 3)


def product(rows: int, outputs: int, inputs: int, weight_bytes: float) -> Work:
    padded, activations = math.ceil(rows / TILE_ROWS) * TILE_ROWS, rows * (outputs + inputs)
    size = outputs * inputs * weight_bytes + 2 * activations
    return Work(2 * padded * outputs * inputs, size, inputs * min(rows, 256) ** 0.5, activations)


def decode_attention(sequences: int, keys: float, longest: int, width: int, key_bytes: float) -> Work:
    """`width` is the numbers that all heads multiply for a key and its value. `keys` is of all sequences."""
    return Work(2 * width * keys, keys * key_bytes, longest**0.5, sequences * width)


def prefill_attention(rows: int, pairs: int, keys: int, longest: int, width: int, key_bytes: float) -> Work:
    """`pairs` are of a query and a key that it sees."""
    return Work(2 * width * pairs, keys * key_bytes, longest, rows * width)


def recurrence(sequences: int, rows: int, longest: int, state_numbers: int, channels: int) -> Work:
    """The convolution and the delta rule. Each sequence's state is read and written once, in float32."""
    return Work(8 * rows * state_numbers, 8 * sequences * state_numbers, longest, rows * channels)


def experts(picks: int, count: int, per_token: int, hidden: int, size: float, weight_bytes: float) -> Work:
    """On a rank that has `size` weights of each. `picks` is `per_token` for each row."""
    unpicked = (1 + (picks - per_token) / count / ROUTING_EVENNESS) ** -ROUTING_EVENNESS
    read = count - (count - per_token) * unpicked
    return Work(2 * picks * size, read * size * weight_bytes, size, picks * hidden)


def all_reduce(size: int) -> Work:
    """Against the link's speed. Small messages use less of it, which the root stands for."""
    return Work(0, size, 0, size**0.5)
