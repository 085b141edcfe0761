"""The progress bar of a batch of programs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def program_progress(label: str, total: int, *, enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Yields the function to call when a program ends. Draws only on a terminal."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=2,  # Drawing takes time from the cores that are being measured.
        disable=not (enabled and console.is_terminal),
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda: progress.advance(task)
