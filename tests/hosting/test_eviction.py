from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import DEFAULT_MARGIN as MARGIN
from proxy.hosting.eviction import CardBudget, Occupant, plan_load

GIB = 1 << 30
KEYS = ("p", "q", "r")


def sizes(most):
    return st.integers(0, most).map(lambda n: n * GIB)


rooms = st.tuples(
    *(
        st.builds(
            CardBudget,
            st.just(key),
            sizes(24),
            sizes(3),
            sizes(3),
            st.booleans(),
            sizes(8),
            st.sampled_from("aab"),
        )
        for key in KEYS
    )
)
tenants = st.lists(
    st.builds(
        Occupant,
        st.just(""),
        st.dictionaries(st.sampled_from(KEYS), sizes(16)),
        st.floats(1, 9),
        st.booleans(),
    ),
    max_size=5,
)


def room_after(room, evict, reclaim):
    gained = (
        sum(tenant.uses.get(room.key, 0) for tenant in evict) + (room in reclaim) * room.reclaimable
    )
    return room.free - room.reserve - room.promised + gained


@given(sizes(24), st.integers(1, 2), rooms, tenants)
def test_no_card_is_overcommitted_and_nothing_goes_that_could_stay(need, count, rooms, tenants):
    def fits(group, evict, reclaim):
        return all(room_after(room, evict, reclaim) >= need + MARGIN for room in group)

    def possible(evict, reclaim):
        families = [room.family for room in rooms if fits([room], evict, reclaim)]
        return any(families.count(family) >= count for family in families)

    plan = plan_load(need, count, rooms, tenants)
    assert (plan is not None) == possible(tenants, rooms)
    if plan:
        assert (len(set(plan.rooms)), len({room.family for room in plan.rooms})) == (count, 1)
        assert fits(plan.rooms, plan.evict, plan.reclaim)
        assert plan.is_ready == possible([], [])
        assert plan.must_wait != possible([tenant for tenant in tenants if tenant.idle], rooms)
        for spared in plan.evict:
            assert not fits(plan.rooms, [t for t in plan.evict if t is not spared], plan.reclaim)
        for spared in plan.reclaim:
            assert not fits(plan.rooms, plan.evict, [r for r in plan.reclaim if r is not spared])


@given(st.lists(sizes(12), max_size=8), rooms)
def test_loads_that_begin_together_never_promise_more_than_is_free(needs, rooms):
    rooms = {room.key: replace(room, reclaimable=0, promised=0) for room in rooms}
    for need in needs:
        if plan := plan_load(need, 1, list(rooms.values()), []):
            (room,) = plan.rooms
            rooms[room.key] = replace(room, promised=room.promised + need)
    assert all(not r.promised or r.promised + r.reserve + MARGIN <= r.free for r in rooms.values())


def test_no_eviction_then_no_comfyui_then_the_roomiest_and_unknown_last():
    choices = [
        CardBudget("roomy", 20 * GIB),
        CardBudget("tight", 12 * GIB),
        CardBudget("comfy", 24 * GIB, has_comfyui=True),
        CardBudget("full", 1 * GIB),
        CardBudget("unknown", None),
    ]
    idler = Occupant("idler", {"full": 20 * GIB}, 1, idle=True)
    for n, best in enumerate(choices):
        assert plan_load(10 * GIB, 1, choices[n:][::-1], [idler]).rooms == (best,)


def test_the_least_recently_used_goes_first():
    old, new = (Occupant(str(used), {"p": 10 * GIB}, used, idle=True) for used in (1, 2))
    assert plan_load(10 * GIB, 1, [CardBudget("p", 4 * GIB)], [new, old]).evict == (old,)
