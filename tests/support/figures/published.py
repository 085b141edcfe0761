"""What a passage may read, and the note that says where that came from."""

import json
from collections import defaultdict
from fnmatch import fnmatch

from sglang_repro.results.cells import flattened, load_cells
from tests.support.figures.benchmarks import ORIGIN, file_of
from tests.support.figures.wording import code, listed, number


class Missing(Exception):
    pass


class Published:
    def __init__(self, folder):
        self.folder, self.sweeps = folder, defaultdict(list)
        cells, self.damaged = load_cells(folder)
        self.cells = [cell for cell in cells if cell.is_measured]
        for cell in self.cells:
            self.sweeps[cell.path.parent.name].append(cell)


class Reading:
    """One passage's view of the results. It remembers what was read, and what was expected in vain."""

    def __init__(self, published):
        self.published, self.doubts, self._origins = published, [], defaultdict(list)

    def sweep(self, *patterns, where=None):
        """The measured cells of these sweeps."""
        sweeps = self.published.sweeps
        names = {pattern: [name for name in sweeps if fnmatch(name, pattern)] for pattern in patterns}
        if absent := [pattern for pattern in patterns if not names[pattern]]:
            raise Missing(f"there is no measured cell in the sweep {listed(absent, 'or')}")
        cells = [cell for found in names.values() for name in found for cell in sweeps[name]]
        return self.cite(list(filter(where, cells)))

    def each(self, *patterns):
        """A list for each. An error names all that are missing."""
        self.sweep(*patterns)
        return [self.sweep(pattern) for pattern in patterns]

    def cite(self, cells):
        for cell in cells:
            self._origins[cell.path.parent.name].append(cell.result)
        return cells

    def benchmark(self, name):
        """The lines that it printed."""
        if not (file := file_of(name, self.published.folder)).exists():
            raise Missing(f"there is no benchmarks/{file.name}: run scripts/figures --measure {name}")
        record = json.loads(file.read_text())
        self._origins[f"benchmarks/{file.name}"].append(record)
        return record["output"]

    def study(self, name):
        """The report of an experiment that has no cells."""
        if not (report := self.published.folder / name / "comparison.md").exists():
            raise Missing(f"there is no {name}/{report.name}: run scripts/figures --measure {name}")
        if (origin := report.with_name(ORIGIN)).exists():
            self._origins[name].append(json.loads(origin.read_text()))
        else:
            self.doubts.append(f"{name} names no commit: run scripts/figures --measure {name}")
        return report.read_text()

    def expect(self, holds, words):
        """For words that rest on figures, and are not written from them."""
        if not holds:
            self.doubts.append(f'the results do not bear out "{words}"')

    def sources(self):
        by_origin = defaultdict(list)
        for name, records in self._origins.items():
            by_origin[_origin(records)].append(f"[{code(name)}](../results/{name})")
        return " ".join(
            f"From {listed(names) if len(names) < 5 else f'{number(len(names))} sweeps'}, at {origin}."
            for origin, names in by_origin.items()
        )


def _origin(records):
    def distinct(values):
        return sorted(set(filter(None, values)))

    environments = [record["environment"] for record in records]
    commits = distinct(
        f"{one['commit'] or 'unknown':.7}" + " (edited)" * bool(one["dirty"]) for one in environments
    )
    cpus = distinct(
        one["hardware"]["cpu"].replace("(R)", "").removesuffix(" Processor") for one in environments
    )
    kernels = distinct(record.get("system", {}).get("instructions") for record in records)
    return f"commit{'s' * (len(commits) > 1)} {listed(commits)} on {listed(cpus)}" + "".join(
        f", with {name}" for name in kernels
    )


def having(cells, **settings):
    """A setting of the system goes by its own name, and any other with `__` for its dots."""

    def has_all(cell):
        own = dict(flattened(cell.config)) | cell.config["system"] | {"workload": cell.workload}
        return all(own.get(name.replace("__", ".")) == value for name, value in settings.items())

    return list(filter(has_all, cells))


def the(cells, **settings):
    if len(found := having(cells, **settings)) != 1:
        wanted = " ".join(f"{name.replace('__', '.')}={value}" for name, value in settings.items())
        sweeps = listed(sorted({cell.sweep for cell in cells})) or "the sweep"
        raise Missing(f"{sweeps} should have one measured cell with {wanted}, and has {len(found)}")
    return found[0]
