"""`python arm_server.py MODULE.so`: the other end of arm.py."""

import importlib
import os
import pickle
import sys
from pathlib import Path

file = Path(sys.argv[1])
sys.path.append(str(file.parent))
objects = {0: importlib.import_module(file.stem)}


class Unpickler(pickle.Unpickler):
    def persistent_load(self, reference):
        number, array = reference
        if array is not None:
            objects[number] = pickle.loads(array)
        return objects[number]


while sys.stdin.buffer.peek(1):
    function, arguments = Unpickler(sys.stdin.buffer).load()
    wanted, number = pickle.load(sys.stdin.buffer), None
    try:
        result = function(*arguments)
    except (AttributeError, TypeError, ValueError) as error:
        result = error
    if not (result is None or type(result) in (bool, int, list) or isinstance(result, Exception)):
        objects[number := len(objects)], result = result, None
    pickle.dump((result, number, [objects[key] for key in wanted]), sys.stdout.buffer)
    sys.stdout.buffer.flush()
os._exit(0)  # Or nanobind would list the objects that are still held.
