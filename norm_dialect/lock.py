"""The process-wide lock, which serialises work on IR and anything else that a fork must not interrupt."""

import os
import threading

LOCK = threading.RLock()

# A fork waits its turn: the child would otherwise inherit half-done work, and locks that nobody releases.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
