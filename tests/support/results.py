"""The stored result of format 1, as a pattern for made-up ones."""

import json
import shutil
from pathlib import Path

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


def copy_of_fixture(folder, change=lambda result: None):
    file = shutil.copytree(FORMAT_1, folder) / "result.json"
    change(result := json.loads(file.read_text()))
    file.write_text(json.dumps(result))
    return file
