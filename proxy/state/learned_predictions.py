"""The statistics of models and targets, to and from the form in which they are stored."""

from proxy.prediction.average import Average
from proxy.prediction.model_stats import ModelStats
from proxy.prediction.prefix_cache import CachedPrompt, PrefixIndex
from proxy.prediction.speeds import Rates, Speeds, plausible
from proxy.prediction.target_stats import TargetStats
from proxy.state.learned_format import Mean, SavedModelStats, SavedTargetStats

_PROMPTS_SAVED = 64  # So many are saved for each target.


def _mean(average: Average) -> Mean:
    return average.value, average.count


def _resume(average: Average, mean: Mean) -> None:
    average.value, average.count = mean


def saved_model_stats(model_stats: ModelStats) -> SavedModelStats:
    return SavedModelStats(
        tokens_per_byte=_mean(model_stats.tokens_per_byte),
        returning=_mean(model_stats.returning),
        gap=_mean(model_stats.gap),
        outputs=[(magnitude, _mean(each)) for magnitude, each in model_stats.outputs.items()],
        any_output=model_stats.any_output,
        rates=model_stats.rates and (*model_stats.rates,),
    )


def recall_model_stats(model_stats: ModelStats, saved: SavedModelStats) -> None:
    _resume(model_stats.tokens_per_byte, saved.tokens_per_byte)
    _resume(model_stats.returning, saved.returning)
    _resume(model_stats.gap, saved.gap)
    model_stats.outputs = {n: Average(value, count=count) for n, (value, count) in saved.outputs}
    model_stats.any_output = saved.any_output
    model_stats.rates = saved.rates and plausible(saved.rates)


def saved_target_stats(stats: TargetStats) -> SavedTargetStats:
    return SavedTargetStats(
        rates=(*stats.speeds.rates,) if stats.speeds.is_settled else None,
        load=_mean(stats.load),
        reports_cache=stats.reports_cache,
        chances=list(map(_mean, stats.cache.chances)),
        prompts=[entry.hashes for entry in stats.cache.entries[:_PROMPTS_SAVED]],
    )


def recall_target_stats(
    stats: TargetStats, saved: SavedTargetStats, index: PrefixIndex, now: float
) -> None:
    stats.speeds = Speeds(saved.rates and Rates(*saved.rates))
    stats.reports_cache = saved.reports_cache
    stats.snapshot = None
    _resume(stats.load, saved.load)
    for chance, mean in zip(stats.cache.chances, saved.chances, strict=False):
        _resume(chance, mean)
    for hashes in reversed(saved.prompts):
        index.add(CachedPrompt(stats.cache, hashes, last_used=now, wanted_until=now))
