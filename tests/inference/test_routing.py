"""The router's choice of a server or replica for each request."""

import asyncio
from collections import Counter

from megatron_rl.inference.routing import Affinity, Router


def route(affinities, targets="abcd", concurrency=100):
    """Route requests that arrive together, to targets that are named by letters.

    Returns:
        The letters of the requests' targets, and the most requests that a target had at once.
    """
    running = Counter()
    peak = Counter()

    async def usable():
        return list(targets)

    async def request(router, affinity):
        async with router.acquire(affinity, usable) as target:
            running[target] += 1
            peak[target] = max(peak[target], running[target])
            await asyncio.sleep(0.001)
            running[target] -= 1
            return target

    async def request_all():
        router = Router(len(targets), concurrency)
        return await asyncio.gather(*(request(router, affinity) for affinity in affinities))

    return "".join(asyncio.run(request_all())), max(peak.values())


def new_episodes(groups, group_size):
    """Return the affinities of new episodes, group after group."""
    group_affinities = [Affinity() for _ in range(groups)]
    return [Affinity(group) for group in group_affinities for _ in range(group_size)]


def test_a_group_stays_on_one_target_while_every_target_has_work():
    assert route(new_episodes(4, 3))[0] == "aaabbbcccddd"


def test_one_group_spreads_over_targets_that_would_be_idle():
    assert route(new_episodes(1, 8))[0] == "aabbccdd"


def test_an_episode_stays_on_its_target_until_that_target_is_lost():
    episodes = new_episodes(1, 4)
    assert route(episodes)[0] == "abcd"
    assert route(episodes[::-1])[0] == "dcba"
    assert route(episodes[:1] * 3)[0] == "aaa"
    assert route(episodes, targets="abd")[0] == "abdd"


def test_no_target_gets_more_requests_than_its_concurrency():
    assert route(new_episodes(5, 8), concurrency=3)[1] == 3
    assert route([Affinity(target="a") for _ in range(9)], concurrency=2) == ("a" * 9, 2)


def test_a_probe_overtakes_the_requests_that_wait_for_its_server():
    order = []

    async def only_server():
        return ["server"]

    async def play():
        router = Router(targets=4, concurrency=1)

        async def hold(name, slot):
            async with slot:
                order.append(name)
                await asyncio.sleep(0.01)

        requests = [hold(number, router.acquire(Affinity(), only_server)) for number in range(4)]
        running = asyncio.gather(*requests)
        while not order:
            await asyncio.sleep(0)
        await asyncio.gather(running, hold("probe", router.next_slot("server")))

    asyncio.run(play())
    assert order == [0, 1, "probe", 2, 3]
