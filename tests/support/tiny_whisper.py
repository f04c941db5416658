"""A Whisper of random weights, with a vocabulary laid out as the real one's."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

MARKS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "startoflm", "startofprev"]
MARKS += ["nocaptions", "notimestamps"]
IDS = {name: 256 + index for index, name in enumerate(MARKS)}
FIRST_TIMESTAMP = 256 + len(MARKS)
CONFIG = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "vocab_size": FIRST_TIMESTAMP + 1501,
    "d_model": 32,
    "max_target_positions": 40,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 64,
}


def save_config(folder: Path, **changes: object) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)


def save_whisper(folder: Path):
    """Returns transformers' model."""
    import torch
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in MARKS])
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"])
    ids["decoder_start_token_id"] = IDS["startoftranscript"]
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**CONFIG, **ids, init_std=0.3)).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():
            if name.endswith("bias"):
                values.normal_(0, 0.1)
        model.proj_out.weight[:256] *= 3  # or the sum of the many timestamps would always win
    model.generation_config = GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in ("en", "de", "fr")},
        task_to_id={task: IDS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=50,
        suppress_tokens=[3, 4, *range(IDS["startoftranscript"], FIRST_TIMESTAMP)],
        max_length=CONFIG["max_target_positions"],
    )
    model.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    return model
