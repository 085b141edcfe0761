"""A script: runs a command, and ends its whole process group if the harness goes away, even by SIGKILL."""

import os
import signal
import subprocess
import sys
import threading


def main() -> None:
    def watch() -> None:
        os.read(int(sys.argv[1]), 1)  # Returns when the harness's end of the pipe closes.
        os.killpg(0, signal.SIGKILL)

    try:
        command = subprocess.Popen(sys.argv[2:], close_fds=False)
    except OSError as error:
        raise SystemExit(f"cannot run {sys.argv[2]}: {error.strerror}") from None
    threading.Thread(target=watch, daemon=True).start()
    code = command.wait()
    if code < 0:
        print(f"killed by {signal.Signals(-code).name}", file=sys.stderr, flush=True)
    os._exit(code & 0xFF)


if __name__ == "__main__":
    main()
