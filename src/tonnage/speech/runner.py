"""The model runner for Whisper, on transformers' modules. It runs the decoder's layers over a KV cache of its own."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.models.tied_head import are_equal
from tonnage.models.whisper import SAMPLE_RATE, WINDOW_POSITIONS, WhisperSpec
from tonnage.planner.plan import Plan
from tonnage.runner.loader.checkpoint import PlainCheckpoint, RandomWeights, TensorSource
from tonnage.runner.loader.torch_module import load_module, torch_type
from tonnage.runner.progress import loading_progress
from tonnage.speech.audio import Samples


class Span(NamedTuple):
    """One window's part of a decoder batch: its slot, and its new tokens from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class WhisperRunner:
    """Whisper's encoder and decoder, with a fixed slot of the KV cache for each window in the batch."""

    def __init__(self, files: ModelFiles, spec: WhisperSpec, plan: Plan, dummy_weights: bool) -> None:
        torch.set_num_threads(plan.stages[0].threads)
        self._device = "cpu" if plan.on_cpu else "cuda"
        self._model: Any = _load(files, spec, plan, self._device, dummy_weights)
        self._extractor = WhisperFeatureExtractor(feature_size=spec.mel_bins)  # type: ignore[no-untyped-call]
        self._dtype = torch_type("fp32" if plan.on_cpu else spec.dtype)
        self._heads = heads = spec.decoder.heads
        # [slot, layer, key or value, head, position, size]: the audio's positions, and then the text's.
        shape = (plan.step.sequences, spec.decoder.layers, 2, heads, WINDOW_POSITIONS + plan.max_model_len)
        self.cache = torch.empty((*shape, spec.width // heads), dtype=self._dtype, device=self._device)

    @torch.inference_mode()
    def encode(self, slot: int, samples: Samples) -> None:
        """Run the encoder, and store the keys and values of each decoder layer's cross-attention."""
        features = self._extractor(samples.astype(np.float32) / 2**15, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        encoder_states = self._model.model.encoder(
            features.input_features.to(self._device, self._dtype)
        ).last_hidden_state[0]
        for layer, cache in zip(self._model.model.decoder.layers, self.cache[slot], strict=True):
            cache[0, :, :WINDOW_POSITIONS] = self._by_head(layer.encoder_attn.k_proj(encoder_states))
            cache[1, :, :WINDOW_POSITIONS] = self._by_head(layer.encoder_attn.v_proj(encoder_states))

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> torch.Tensor:
        """After each span's last token, on the host in fp32. A span of several tokens must start its sequence."""
        decoder, counts = self._model.model.decoder, [len(span.tokens) for span in spans]
        tokens = torch.tensor([token for span in spans for token in span.tokens], device=self._device)
        positions = [span.start + offset for span in spans for offset in range(len(span.tokens))]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        for index, layer in enumerate(decoder.layers):
            caches = [self.cache[span.slot, index] for span in spans]
            normed, own = layer.self_attn_layer_norm(x), layer.self_attn
            new = torch.stack([self._by_head(own.k_proj(normed)), self._by_head(own.v_proj(normed))])
            text = []
            for span, cache, rows in zip(spans, caches, torch.split(new, counts, dim=2), strict=True):
                text.append(cache[:, :, WINDOW_POSITIONS : WINDOW_POSITIONS + span.start + len(span.tokens)])
                text[-1][:, :, span.start :] = rows
            x += self._attend(own, normed, counts, text, causal=True)
            audio = [cache[:, :, :WINDOW_POSITIONS] for cache in caches]
            x += self._attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), counts, audio, causal=False)
            x += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        last = decoder.layer_norm(x[(np.cumsum(counts) - 1).tolist()])
        logits: torch.Tensor = self._model.proj_out(last).float().cpu()
        return logits

    def _attend(
        self, attention: Any, x: torch.Tensor, counts: list[int], caches: list[torch.Tensor], causal: bool
    ) -> torch.Tensor:
        queries = torch.split(self._by_head(attention.q_proj(x)), counts, dim=1)
        attn_out = [
            scaled_dot_product_attention(query[None], cache[:1], cache[1:], is_causal=causal and count > 1)[0]
            for query, cache, count in zip(queries, caches, counts, strict=True)
        ]
        output: torch.Tensor = attention.out_proj(torch.cat(attn_out, dim=1).transpose(0, 1).flatten(1))
        return output

    def _by_head(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(len(rows), self._heads, -1).transpose(0, 1)


def _load(files: ModelFiles, spec: WhisperSpec, plan: Plan, device: str, dummy_weights: bool) -> torch.nn.Module:
    # Its own ids for these may be out of range.
    settings: dict[str, Any] = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    settings |= {**spec.library_config(), "attn_implementation": "sdpa"}
    config = WhisperConfig(**settings)
    source: TensorSource = RandomWeights() if dummy_weights else PlainCheckpoint(files.name, files.weight_paths())
    if isinstance(source, PlainCheckpoint):
        _require_tied(source)
    is_bare = isinstance(source, PlainCheckpoint) and "encoder.conv1.weight" in source.tensors  # from WhisperModel
    with contextlib.closing(source), loading_progress(plan.stages[0].buffers["weights"]) as advance:
        return load_module(
            lambda: WhisperForConditionalGeneration(config),
            source,
            spec.dtype,
            device,
            lambda name: name.removeprefix("model.") if is_bare else name,
            advance,
        )


def _require_tied(source: PlainCheckpoint) -> None:
    head, table = (source.tensors.get(f"{module}.weight") for module in ("proj_out", "model.decoder.embed_tokens"))
    if head and table and not are_equal(head, table):
        source.close()
        raise InputError(
            f"{source.model} has a proj_out that differs from its embedding; Tonnage runs tied Whispers only"
        )
