"""A process that ends a local Ray's agents once their raylet has gone.

When the process that started Ray is killed, so are the raylet and Ray's server. The agents then stay, trying
to report that to the server.
"""

import sys
import time
from contextlib import suppress

import psutil


def main() -> None:
    agents = []
    with suppress(psutil.NoSuchProcess):
        raylet = psutil.Process(int(sys.argv[1]))
        agents = raylet.children()
        print(flush=True)
        while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    for agent in agents:
        with suppress(psutil.NoSuchProcess):  # Also if another process has its id by now.
            agent.kill()


if __name__ == "__main__":
    main()
