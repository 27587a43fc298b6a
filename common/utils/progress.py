"""Progress of a long task: a bar on a terminal, and elsewhere a log line at a fixed interval."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

from tqdm import tqdm

logger = logging.getLogger(__name__)

LOG_INTERVAL = 20  # seconds


class ProgressLog:
    """Logs `done`, `total`, `detail` and the time left from a thread, so that a slow step cannot delay the line."""

    def __init__(self, unit: str, total: int, done: int = 0) -> None:
        self.unit, self.total, self.done, self.detail = unit, total, done, ""
        self.initial_count, self.start_time, self.stopped = done, time.monotonic(), threading.Event()
        if not sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
            threading.Thread(target=self.log_until_stopped, daemon=True).start()

    def log_until_stopped(self) -> None:
        while not self.stopped.wait(LOG_INTERVAL):
            rate = (self.done - self.initial_count) / (time.monotonic() - self.start_time)
            remaining = timedelta(seconds=round((self.total - self.done) / rate)) if rate else "unknown time"
            logger.info("%s %d/%d: %s%s left", self.unit, self.done, self.total, self.detail, remaining)


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    log = ProgressLog(description, total)
    try:
        for item in tqdm(items, description, total, leave=False, disable=None):
            log.done += 1
            yield item
    finally:
        log.stopped.set()
