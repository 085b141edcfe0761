from graphlib import TopologicalSorter

import grimp


def test_no_file_of_the_engine_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("sglang_repro", cache_dir=None)
    files = graph.find_descendants("sglang_repro.runtime")
    assert "sglang_repro.runtime.scheduling.scheduler" in files
    imports = {file: graph.find_modules_directly_imported_by(file) & files for file in files}
    TopologicalSorter(imports).prepare()  # Raises an error that names the cycle.
