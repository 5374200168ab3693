"""The lock that threads take turns at: for work on IR, and whatever else a fork must not cut short."""

import os
import threading

LOCK = threading.RLock()

# A fork waits its turn: the child would otherwise inherit half-done work, and locks that nobody releases.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
