"""Habits and profiles, to and from the form in which they are stored."""

from proxy.prediction.average import Average
from proxy.prediction.model_stats import Habits
from proxy.prediction.prefix_cache import PrefixIndex, Strand
from proxy.prediction.speeds import Rates, Speeds, plausible
from proxy.prediction.target_stats import Profile
from proxy.state.learned_format import Mean, SavedHabits, SavedProfile

_PROMPTS_SAVED = 64  # for each profile


def _mean(average: Average) -> Mean:
    return average.value, average.count


def _resume(average: Average, mean: Mean) -> None:
    average.value, average.count = mean


def saved_habits(habits: Habits) -> SavedHabits:
    return SavedHabits(
        tokens_per_byte=_mean(habits.tokens_per_byte),
        returning=_mean(habits.returning),
        gap=_mean(habits.gap),
        outputs=[(magnitude, _mean(each)) for magnitude, each in habits.outputs.items()],
        any_output=habits.any_output,
        rates=habits.rates and (*habits.rates,),
    )


def recall_habits(habits: Habits, saved: SavedHabits) -> None:
    _resume(habits.tokens_per_byte, saved.tokens_per_byte)
    _resume(habits.returning, saved.returning)
    _resume(habits.gap, saved.gap)
    habits.outputs = {n: Average(value, count=count) for n, (value, count) in saved.outputs}
    habits.any_output, habits.rates = saved.any_output, saved.rates and plausible(saved.rates)


def saved_profile(profile: Profile) -> SavedProfile:
    return SavedProfile(
        rates=(*profile.speeds.rates,) if profile.speeds.is_settled else None,
        load=_mean(profile.load),
        reports_cache=profile.reports_cache,
        chances=list(map(_mean, profile.cache.chances)),
        prompts=[strand.marks for strand in profile.cache.strands[:_PROMPTS_SAVED]],
    )


def recall_profile(profile: Profile, saved: SavedProfile, index: PrefixIndex, now: float) -> None:
    profile.speeds = Speeds(saved.rates and Rates(*saved.rates))
    profile.reports_cache, profile.outlook = saved.reports_cache, None
    _resume(profile.load, saved.load)
    for chance, mean in zip(profile.cache.chances, saved.chances, strict=False):
        _resume(chance, mean)
    for marks in reversed(saved.prompts):
        index.add(Strand(profile.cache, marks, last_used=now, wanted_until=now))
