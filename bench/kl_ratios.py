"""One build's KL over another's, as the geometric mean over kinds of text, so that no kind outweighs the others."""

import math
import statistics
from collections.abc import Sequence

# The KL of every token, as bench_token_kl gives it: [kind][window][token].
TokenKl = Sequence[Sequence[Sequence[float]]]

# The share of the baseline's tokens that lie under the cap.
UNCAPPED = 0.95


def mean_ratio(build: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.geometric_mean(own / other for own, other in zip(build, baseline, strict=True))


def paired_ratio(build: TokenKl, baseline: TokenKl, capped: bool) -> tuple[float, float]:
    """The ratio, and its standard error over windows.

    A few tokens carry much of a plain mean, and which they are is luck. If `capped`, both builds' tokens count as at
    most a cap, which the baseline sets for each kind. That is steadier, but it pulls a ratio toward 1, and it hides a
    change that harms a few tokens greatly. So read both.
    """
    own_means, other_means, variance = [], [], 0.0
    for own_windows, other_windows in zip(build, baseline, strict=True):
        ranked = sorted(kl for window in other_windows for kl in window)
        cap = ranked[int(UNCAPPED * len(ranked))] if capped else math.inf
        own, other = (
            [statistics.fmean(min(kl, cap) for kl in window) for window in windows]
            for windows in (own_windows, other_windows)
        )
        own_means.append(statistics.fmean(own))
        other_means.append(statistics.fmean(other))
        differences = [a / own_means[-1] - b / other_means[-1] for a, b in zip(own, other, strict=True)]
        variance += statistics.variance(differences) / len(differences)
    ratio = mean_ratio(own_means, other_means)
    return ratio, ratio * math.sqrt(variance) / len(baseline)
