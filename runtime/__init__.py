"""The engine. Start at engine.py; docs/architecture.md follows a request through the folders."""
