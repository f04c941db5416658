"""vLLM's way for a request to name its adapter."""

from dataclasses import dataclass


@dataclass
class LoRARequest:
    """The LoRA adapter that a request runs with.

    Adapters are told apart by their files' content, so the name and the number are only labels.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # a folder that PEFT saved, or a Hugging Face id
    lora_local_path: str | None = None  # its older name
    base_model_name: str | None = None
    load_inplace: bool = False  # has no effect: changed files are always read again

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path or self.lora_local_path or ""
