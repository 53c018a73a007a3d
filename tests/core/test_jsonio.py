import json

from hypothesis import given
from hypothesis import strategies as st

from proxy.core.jsonio import has_more_than

TEXT = st.text('"\\{[,]}a', max_size=8)
VALUES = st.recursive(TEXT | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v))


def containers_in(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + sum(map(containers_in, value.values() if isinstance(value, dict) else value))


@given(VALUES)
def test_only_what_is_outside_strings_is_counted(value):
    data, count = json.dumps(value).encode(), containers_in(value)
    assert not has_more_than(data, count, 10_000)
    assert has_more_than(data, count - 1, 10_000)
