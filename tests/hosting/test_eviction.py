from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import DEFAULT_MARGIN as MARGIN
from proxy.hosting.eviction import CardBudget, Occupant, plan_load

GIB = 1 << 30
KEYS = ("p", "q", "r")


def sizes(most):
    return st.integers(0, most).map(lambda n: n * GIB)


budgets = st.tuples(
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
occupants = st.lists(
    st.builds(
        Occupant,
        st.just(""),
        st.dictionaries(st.sampled_from(KEYS), sizes(16)),
        st.floats(1, 9),
        st.booleans(),
    ),
    max_size=5,
)


def room_after(budget, evict, reclaim):
    gained = (
        sum(occupant.uses.get(budget.key, 0) for occupant in evict)
        + (budget in reclaim) * budget.reclaimable
    )
    return budget.free - budget.reserve - budget.promised + gained


@given(sizes(24), st.integers(1, 2), budgets, occupants)
def test_no_card_is_overcommitted_and_nothing_goes_that_could_stay(need, count, budgets, occupants):
    def fits(group, evict, reclaim):
        return all(room_after(budget, evict, reclaim) >= need + MARGIN for budget in group)

    def possible(evict, reclaim):
        families = [budget.family for budget in budgets if fits([budget], evict, reclaim)]
        return any(families.count(family) >= count for family in families)

    plan = plan_load(need, count, budgets, occupants)
    assert (plan is not None) == possible(occupants, budgets)
    if plan:
        assert (len(set(plan.budgets)), len({budget.family for budget in plan.budgets})) == (
            count,
            1,
        )
        assert fits(plan.budgets, plan.evict, plan.reclaim)
        assert plan.is_ready == possible([], [])
        assert plan.must_wait != possible(
            [occupant for occupant in occupants if occupant.idle], budgets
        )
        for spared in plan.evict:
            assert not fits(plan.budgets, [t for t in plan.evict if t is not spared], plan.reclaim)
        for spared in plan.reclaim:
            assert not fits(plan.budgets, plan.evict, [r for r in plan.reclaim if r is not spared])


@given(st.lists(sizes(12), max_size=8), budgets)
def test_loads_that_begin_together_never_promise_more_than_is_free(needs, budgets):
    budgets = {budget.key: replace(budget, reclaimable=0, promised=0) for budget in budgets}
    for need in needs:
        if plan := plan_load(need, 1, list(budgets.values()), []):
            (budget,) = plan.budgets
            budgets[budget.key] = replace(budget, promised=budget.promised + need)
    assert all(
        not r.promised or r.promised + r.reserve + MARGIN <= r.free for r in budgets.values()
    )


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
        assert plan_load(10 * GIB, 1, choices[n:][::-1], [idler]).budgets == (best,)


def test_the_least_recently_used_goes_first():
    old, new = (Occupant(str(used), {"p": 10 * GIB}, used, idle=True) for used in (1, 2))
    assert plan_load(10 * GIB, 1, [CardBudget("p", 4 * GIB)], [new, old]).evict == (old,)
