"""The engine. Start at engine.py; docs/architecture.md follows a request through the folders."""

from sglang_repro.runtime.benchmarks.moved import forward_old_paths

forward_old_paths()
