"""Tools, environments and rewards that are written for TRL, and know nothing of this project."""

import asyncio
import contextlib
import enum
import io
import json
import signal
import sqlite3
import threading
from dataclasses import dataclass
from pathlib import Path


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        The sum.
    """
    return a + b


def run(code: str) -> str:
    """Run Python. This works only on the main thread, and only for one caller at a time.

    Args:
        code: The program.
    """
    signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


async def fetch(page: str) -> dict:
    """Fetch a page.

    Args:
        page: Its name.
    """
    await asyncio.sleep(0.01)
    return {"page": page, "text": {"home": "Welcome"}[page]}


class Status(enum.Enum):
    EMPTY = 0
    STOCKED = 1


@dataclass(frozen=True)
class Item:
    name: str


class Ledger:
    def __init__(self):
        self.audits = 0

    def audit(self):
        self.audits += 1


class Shop:
    """An environment that cannot be pickled, and whose database works on only one thread."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table stock (name)")
        self.lock = threading.Lock()

    def reset(self, budget, **columns):
        self.database.execute("delete from stock")
        self.budget = budget
        self.columns = sorted(columns)
        self.status = Status.EMPTY
        self.items = set()
        self.notes = []
        self.ledger = Ledger()
        return f" You have {budget} coins."

    def buy(self, name: str) -> list | str:
        """Buy an item.

        Args:
            name: Its name.
        """
        if not self.budget:
            raise ValueError("You have no coins.")
        self.budget -= 1
        self.status = Status.STOCKED
        self.items.add(Item(name))
        self.database.execute("insert into stock values (?)", [name])
        return self.database.execute("select * from stock").fetchall() if name == "map" else "Sold."

    @property
    def is_broke(self):
        return not self.budget

    def _note(self, text):
        self.notes.append(text)

    def get_reward(self):
        return len(self.items) + self.ledger.audits / 4 + len(self.notes) / 32


class Door:
    def reset(self, **columns):
        self.knocks = 0
        self.marks = {}

    async def knock(self) -> str:
        """Knock on the door."""
        self.knocks += 1
        return "Nobody answers."

    def mark(self, sign: str) -> dict:
        """Mark the door, and return all its marks.

        Args:
            sign: The mark.
        """
        self.marks[sign] = True
        return self.marks

    async def _count(self):
        await asyncio.sleep(0)
        return self.knocks


def uses_tools(completions, **_):
    return [
        sum(len(message.get("tool_calls", [])) for message in completion)
        - sum("error" in message["content"] for message in completion if message["role"] == "tool")
        for completion in completions
    ]


def inspects(environments, log_extra, **_):
    """Score the shops by what the real objects say, and change them for `get_reward` to see."""
    return [_inspect_shop(shop) if type(shop) is Shop else None for shop in environments]


def _inspect_shop(shop):
    with shop.lock:
        (count,) = shop.database.execute("select count(*) from stock").fetchone()
    shop.ledger.audit()
    notes = shop.notes
    shop._note("seen")
    notes.append("twice")
    try:
        shop.database.execute("select nothing")
    except sqlite3.OperationalError:
        count += 0.5
    facts = [
        shop.status is Status.STOCKED,
        Item("rope") in shop.items,
        isinstance(shop.database, sqlite3.Connection),
        type(shop.ledger) is Ledger,
        shop.is_broke,
        hasattr(shop, "knocks"),
        json.dumps(notes) == '["seen", "twice"]',
        shop.columns == ["prompt", "record"],
    ]
    return count + sum(fact * 2**index for index, fact in enumerate(facts))


async def counts_knocks(environments, **_):
    return [await door._count() if isinstance(door, Door) else None for door in environments]


def records(prompts, completions, completion_ids, record, **_):
    """Write what a reward function is given to the file that the column `record` names."""
    episodes = list(zip(prompts, completions, completion_ids, strict=True))
    Path(record[0]).write_text(json.dumps(episodes))
    return [len(ids) / 1024 for ids in completion_ids]
