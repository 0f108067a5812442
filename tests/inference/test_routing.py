import asyncio
from collections import Counter

from megatron_rl.inference.routing import Affinity, Router


def route(affinities, places="abcd", concurrency=100):
    """Where requests that arrive together go, and the most that any place had at once."""
    running, most = Counter(), Counter()

    async def usable():
        return list(places)

    async def request(router, affinity):
        async with router.place(affinity, usable) as place:
            running[place] += 1
            most[place] = max(most[place], running[place])
            await asyncio.sleep(0.001)
            running[place] -= 1
            return place

    async def together():
        own = Router(len(places), concurrency)
        return await asyncio.gather(*(request(own, affinity) for affinity in affinities))

    return "".join(asyncio.run(together())), max(most.values())


def groups(count, size):
    return [Affinity(home) for home in [Affinity() for _ in range(count)] for _ in range(size)]


def test_a_group_stays_together_while_every_place_has_work():
    assert route(groups(4, 3))[0] == "aaabbbcccddd"


def test_one_group_spreads_over_places_that_would_stand_idle():
    assert route(groups(1, 8))[0] == "aabbccdd"


def test_an_episode_stays_with_its_history_until_that_place_is_lost():
    episodes = groups(1, 4)
    assert route(episodes)[0] == "abcd"
    assert route(episodes[::-1])[0] == "dcba"
    assert route(episodes[:1] * 3)[0] == "aaa"
    assert route(episodes, places="abd")[0] == "abdd"


def test_no_place_gets_more_than_its_concurrency():
    assert route(groups(5, 8), concurrency=3)[1] == 3
    assert route([Affinity(place="a") for _ in range(9)], concurrency=2) == ("a" * 9, 2)
