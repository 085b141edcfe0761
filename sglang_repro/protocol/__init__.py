"""What programs and systems say to each other: plain types, on the standard library alone."""

# ruff: noqa: F403 (the package is one namespace, and its files are its chapters)
from sglang_repro.protocol.backend import *
from sglang_repro.protocol.checks import *
from sglang_repro.protocol.clock import *
from sglang_repro.protocol.errors import *
from sglang_repro.protocol.reasoning import *
from sglang_repro.protocol.replies import *
from sglang_repro.protocol.requests import *
from sglang_repro.protocol.sampling import *
from sglang_repro.protocol.system import *
