"""One seeded scheduler and clock. Every thread of the product is a greenlet here.

A task runs until it takes a lock or waits. Then the seed says who goes on, and time passes only
when nobody can. So a run depends on its seed alone.
"""

import math
import random
import traceback
from dataclasses import dataclass

from greenlet import GreenletExit, getcurrent, greenlet


class Violation(BaseException):
    """No handler of the product catches it."""


@dataclass(eq=False)
class Host:
    name: str
    dead: bool = False
    frozen_until: float = 0.0
    skew: float = 0.0


class Task(greenlet):
    wake, ready = 0.0, staticmethod(lambda: False)


class Clock:
    def __init__(self, seed, stalls=0.0):
        """At a lock, a task is set aside for a long while with the probability `stalls`."""
        global current
        current = self
        self.random, self.stalls, self.now, self.over = random.Random(seed), stalls, 0.0, False
        self.tasks, self.trace, self._loop = [], [], getcurrent()

    def note(self, what):
        self.trace.append(f"{self.now:8.3f} {getcurrent().host.name}: {what}")

    def spawn(self, work, host=None):
        """It inherits the caller's host."""

        def run():
            try:
                work()
            except Exception:
                raise Violation(f"an error escaped its thread:\n{traceback.format_exc()}") from None

        task = Task(run, self._loop)
        task.host = host or getcurrent().host
        self.tasks.append(task)
        return task

    def wait(self, ready=lambda: False, timeout=None):
        if self.over:
            raise GreenletExit
        task = getcurrent()
        task.ready, task.wake = ready, math.inf if timeout is None else self.now + max(timeout, 0)
        self._loop.switch()
        return bool(ready())

    def sleep(self, seconds):
        self.wait(timeout=seconds)

    def preempt(self):
        if not self.over and (draw := self.random.random()) < 0.25:
            self.sleep(self.random.uniform(0, 2) if draw < self.stalls else 0)

    def run(self, main, deadline):
        first = self.spawn(main, Host("router"))
        try:
            while not first.dead:
                self._step(deadline)
        finally:
            self.over = True
            for task in self.tasks:
                try:
                    task.throw()
                except BaseException:  # Its clean-up ran without locks, and proves nothing.
                    continue

    def _step(self, deadline):
        now, live = self.now, [task for task in self.tasks if not task.host.dead]
        awake = (task for task in live if task.host.frozen_until <= now)
        if runnable := [task for task in awake if task.wake <= now or task.ready()]:
            (task := self.random.choice(runnable)).switch()
            if task.dead:
                self.tasks.remove(task)
            return
        self.now = min(t.host.frozen_until if t.host.frozen_until > now else t.wake for t in live)
        if self.now > deadline:
            raise Violation("a hang: something waited without a deadline")


current: Clock = None
