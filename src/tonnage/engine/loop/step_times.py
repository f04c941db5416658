"""A running estimate of how long a model's step takes, by its number of tokens."""

_WEIGHT = 0.05  # of a new measurement
# The line's slope counts, beside the recent steps, for as much as steps whose sizes have this variance. So it holds
# while they all have one size.
_SLOPE_VARIANCE = 0.5
# At first, each further token is taken to add this share of a step of one. A slope that nothing confirms drifts back
# there, or else one that noise made too steep would stop the drafts that could correct it.
_FIRST_TOKEN_SHARE, _DRIFT = 0.05, 0.002
_MAX_SURPRISE = 3  # a step that took longer than this many times its estimate was held up by something else


class StepTimes:
    """A straight line through the recent steps' (tokens, seconds), by least squares. It is zero before the first."""

    def __init__(self) -> None:
        self.count = 0
        self.token_seconds = 0.0  # the slope: what one more token adds to a step
        self._mean_tokens, self._mean_seconds = 1.0, 0.0
        self._variance = self._covariance = 0.0

    def seconds(self, tokens: int) -> float:
        return self._mean_seconds + self.token_seconds * (tokens - self._mean_tokens)

    def record(self, tokens: int, seconds: float) -> None:
        if self.count and tokens <= 2 * self._mean_tokens:  # the line says little about much larger steps
            seconds = min(seconds, _MAX_SURPRISE * self.seconds(tokens))
        self.count += 1
        weight = max(_WEIGHT, 1 / self.count)
        more_tokens, more_seconds = tokens - self._mean_tokens, seconds - self._mean_seconds
        self._mean_tokens += weight * more_tokens
        self._mean_seconds += weight * more_seconds
        self._variance = (1 - weight) * (self._variance + weight * more_tokens**2)
        self._covariance = (1 - weight) * (self._covariance + weight * more_tokens * more_seconds)

        usual = _FIRST_TOKEN_SHARE * self._mean_seconds / (1 + _FIRST_TOKEN_SHARE * (self._mean_tokens - 1))
        before = usual if self.count == 1 else self.token_seconds + _DRIFT * (usual - self.token_seconds)
        slope = (self._covariance + _SLOPE_VARIANCE * before) / (self._variance + _SLOPE_VARIANCE)
        self.token_seconds = min(max(slope, 0), self._mean_seconds / self._mean_tokens)
