"""Sampling for Whisper, under its rules for timestamps and suppressed tokens."""

from types import SimpleNamespace
from typing import Any

import torch
from transformers import WhisperTimeStampLogitsProcessor

from tonnage.runner.sampling import uniform
from tonnage.speech.vocabulary import Vocabulary


class WindowSampler:
    """The sampler of one window. Its tokens are phrases, each between two timestamps that never run backwards."""

    def __init__(self, vocabulary: Vocabulary, temperature: float, seed: int) -> None:
        self.tokens: list[int] = []  # less the end
        self.temperature = temperature
        self.ended = False
        self._vocabulary, self._seed = vocabulary, seed
        self._logprob = 0.0
        settings: Any = SimpleNamespace(
            no_timestamps_token_id=vocabulary.first_timestamp - 1,
            eos_token_id=vocabulary.end,
            max_initial_timestamp_index=vocabulary.latest_first_timestamp,
        )
        self._timestamp_rules = WhisperTimeStampLogitsProcessor(settings, begin_index=0)

    @property
    def avg_logprob(self) -> float:
        return self._logprob / (len(self.tokens) + self.ended)

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor) -> None:
        logits[self._vocabulary.never] = -torch.inf
        history: Any = torch.tensor([self.tokens], dtype=torch.long)
        logprobs = self._timestamp_rules(history, logits[None])[0].log_softmax(0)
        if self.temperature:
            sums = ((logprobs - logprobs.max()).double() / self.temperature).exp().cumsum(0)
            token = int((sums <= sums[-1] * uniform(self._seed, len(self.tokens))).sum())
        else:
            token = int(logprobs.argmax())
        self._logprob += float(logprobs[token])
        self.ended = token == self._vocabulary.end
        if not self.ended:
            self.tokens.append(token)
