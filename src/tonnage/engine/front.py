"""What the synchronous and the asynchronous engine both offer, apart from running requests."""

from tonnage.engine.intake import Intake
from tonnage.engine.pooling_intake import PoolingIntake
from tonnage.engine.served_model import ServedModel
from tonnage.text.hf_style import HfStyleTokenizer


class EngineFront:
    def __init__(self, model: ServedModel) -> None:
        self._intake = PoolingIntake(model, model.head) if model.head else Intake(model)
        self.args = model.args
        self.plan = model.plan
        self.model_config = model.config
        self.tokenizer = model.tokenizer
        self.chat_template = model.chat_template
        self.images = model.images
        self.default_sampling_params = dict(model.generation.defaults)  # only what the generation config sets
        self.reserve = self._intake.admission.reserve

    def get_tokenizer(self) -> HfStyleTokenizer:
        config = self.model_config
        return HfStyleTokenizer(self.tokenizer, self.chat_template, self.args.tokenizer, config.max_model_len)
