"""An environment with nested containers and module-level constants, for tests of proxies."""

import threading
import time
from typing import NamedTuple

import numpy as np


class Task:
    def __init__(self, count):
        self.count = count


class Step(NamedTuple):
    status: object


DONE = object()
FAILED = object()
HARD = [Task(1), Task(2)]
EASY = {Task(3), Task(4)}
TRIES = Task(0)
SPARE = Task(0)
LOCK = threading.Lock()


def containers_in(root):
    """Return each container that can be reached from a list once, in a fixed order."""
    found = [root]
    for container in found:
        items = container.values() if isinstance(container, dict) else container
        for item in items if isinstance(container, list | dict) else ():
            if not isinstance(item, int) and not any(item is known for known in found):
                found.append(item)
    return found


def layout(root):
    """Describe all containers, with each nested one as its position among them."""
    found = containers_in(root)
    names = {id(container): f"#{index}" for index, container in enumerate(found)}

    def describe(container):
        if isinstance(container, dict):
            return [(key, names.get(id(item), item)) for key, item in container.items()]
        if isinstance(container, list):
            return [names.get(id(item), item) for item in container]
        return container.tolist() if isinstance(container, np.ndarray) else set(container)

    return list(map(describe, found))


def change(roots, action, where, what):
    """Change one of the containers that can be reached from the roots."""
    found = containers_in(roots)[1:]
    target = found[where % len(found)]
    new = [[], {}, set(), np.zeros(2)][what % 4]
    item = {"new": new, "alias": found[what % len(found)]}.get(action, what)
    if isinstance(target, np.ndarray):
        target[what % 2] += 1
    elif isinstance(target, set):
        target ^= {what}
    elif isinstance(target, dict):
        target.pop(what % 3, None)
        if action != "pop":
            target[what % 3] = item
    elif action == "reverse":
        target.reverse()
    elif action == "pop":
        del target[:1]
    else:
        target.append(item)


class Board:
    STRICT = object()
    naps = 0

    def reset(self):
        row = [0]
        self.root = [row, {0: row, 1: {1}}, np.zeros(2)]
        self.history = [{"ok": False}]
        self.last = self.history[-1]
        self.status = DONE
        self.step = Step(DONE)
        self.mode = self.STRICT
        self.task = HARD[1]
        self.fresh = Task(2)
        self.spare = SPARE
        self.lock = LOCK
        self.rule = layout
        self.tries = TRIES
        TRIES.count = 1

    def nap(self):
        time.sleep(0.1)
        Board.naps += 1

    def _change(self, *arguments):
        change([self.root], *arguments)

    def _container(self, index):
        found = containers_in(self.root)
        return found[index % len(found)]

    def _layout(self):
        return layout(self.root)

    async def _verify(self):
        self.last["ok"] = True

    def _is_done(self, status):
        return status is DONE

    def _spoil(self):
        SPARE.count += 1
