"""The prompts of a load test: random words, the lines of a JSONL file, or ShareGPT's conversations."""

import itertools
import json
import logging
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tonnage.cli.bench.args import BenchArgs
from tonnage.config.flag_values import positive_size
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.files.json_lines import Line, read_lines
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_json
from tonnage.core.sizes import MIB
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import Chat
from tonnage.text.loading import load_text
from tonnage.text.tokenizer.base import Tokenizer

logger = logging.getLogger("tonnage")

# After a space, each is one token in the usual vocabularies.
_COMMON_TEXT = """
the of and to in is that for it with as was on be by at this have from or one had not but what all were when we there
can an your which their said if do will each about how up out them then she many some so these would other into has
more her two like him see time could no make than first been its who now people my made over did down only way
"""
_SAMPLED_TOKENS = 8192
_MAX_LINE_BYTES = 64 * MIB
# vLLM leaves out ShareGPT's conversations that are outside these bounds, so results compare only if we do.
_SHAREGPT_MIN_TOKENS, _SHAREGPT_MAX_PROMPT_TOKENS, _SHAREGPT_MAX_TOKENS = 4, 1024, 2048


class Prompt(NamedTuple):
    """One request's text and lengths."""

    text: str
    tokens: int  # by our count; the server's own replaces it
    output_tokens: int


class Text(NamedTuple):
    """A model's tokenizer and chat template."""

    tokenizer: Tokenizer
    template: Chat

    def count(self, text: str, *, add_special_tokens: bool = False) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))


def load_tokenizer(args: BenchArgs, name: str) -> Text | None:
    """A server's name for its model need not be a Hub id, so a tokenizer is required only if it was named."""
    if args.skip_tokenizer_init:
        return None
    try:
        return Text(*load_text(ModelFiles.open(name), args.tokenizer_mode))
    except TonnageError as error:
        if args.tokenizer:
            raise
        logger.warning("Going on without a tokenizer, which --tokenizer can name: %s", error)
        return None


def make_prompts(args: BenchArgs, text: Text | None, draws: random.Random) -> list[Prompt]:
    if args.dataset == "random":
        return _random_prompts(args, text, draws)
    path = Path(args.dataset_path or "").expanduser()
    if args.dataset == "sharegpt":
        chosen = list(itertools.islice(_sharegpt_prompts(args, path, text, draws), args.num_prompts))
    else:
        lines = _custom_prompts(args, path)
        chosen = list(itertools.islice(lines, args.num_prompts))
        if not args.disable_shuffle:
            _sample_into(chosen, lines, draws)
        if text:
            chosen = [_as_sent(prompt, args, text) for prompt in chosen]
    if not chosen:
        raise InputError(f"{path} has no prompts", "dataset_path")
    if len(chosen) < args.num_prompts and args.oversample:
        logger.warning("%s has %d prompts, so they are sent again, and may hit a prefix cache", path, len(chosen))
        chosen = list(itertools.islice(itertools.cycle(chosen), args.num_prompts))
    return chosen


def warmup_prompts(args: BenchArgs, text: Text | None, like: Prompt) -> list[Prompt]:
    """Random ones of their own, so that they put none of the test's prompts into a prefix cache."""
    if not args.num_warmups:
        return []
    draws = random.Random(f"warm-up {args.seed}")
    words = _words(text, draws)
    return [like._replace(text="".join(draws.choices(words, k=like.tokens))) for _ in range(args.num_warmups)]


def _random_prompts(args: BenchArgs, text: Text | None, draws: random.Random) -> list[Prompt]:
    def near(length: int) -> int:
        spread = int(length * args.random_range_ratio)
        return draws.randint(length - spread, length + spread)

    words = _words(text, draws)
    prefix = "".join(draws.choices(words, k=args.random_prefix_len))
    added = text.count(words[0], add_special_tokens=not args.is_chat) - 1 if text else 0  # a BOS, or a first space
    prompts = []
    for _ in range(args.num_prompts):
        length = near(args.random_input_len)
        own = "".join(draws.choices(words, k=max(1, length - added)))
        prompts.append(
            Prompt(prefix + own, args.random_prefix_len + length, near(args.output_len or args.random_output_len))
        )
    return prompts


def _words(text: Text | None, draws: random.Random) -> list[str]:
    """Words, each after a space, that add one token to a text."""
    common = [f" {word}" for word in _COMMON_TEXT.split()]
    if text is None:
        return common
    tokenizer, before = text.tokenizer, text.count("a")
    tokens = draws.sample(range(tokenizer.vocab_size), min(_SAMPLED_TOKENS, tokenizer.vocab_size))
    names = (tokenizer.decode([token]).strip() for token in tokens)
    words = dict.fromkeys(f" {name}" for name in names if re.fullmatch("[A-Za-z]+", name))
    single = [word for word in words if text.count(f"a{word}") == before + 1]
    return single if len(single) > 1 else common


def _custom_prompts(args: BenchArgs, path: Path) -> Iterator[Prompt]:
    try:
        with path.open("rb") as file:
            for line in read_lines(file, str(path), _MAX_LINE_BYTES):
                try:
                    yield _custom_prompt(args, line)
                except (ValueError, RecursionError) as error:
                    raise InputError(f"{path}, line {line.number}: {error}", "dataset_path") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or 'it is not a file'}", "dataset_path") from None


def _custom_prompt(args: BenchArgs, line: Line) -> Prompt:
    if not line.is_whole:
        raise ValueError(f"it is over {_MAX_LINE_BYTES:,} bytes")
    try:
        fields = json.loads(line.data.decode())
    except UnicodeDecodeError:
        raise ValueError("it is not valid UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON ({error.msg}, at column {error.colno}); put one object on each line"
        ) from None
    if not isinstance(fields, dict) or not isinstance(prompt := fields.get("prompt"), str) or not prompt:
        raise ValueError('it should be like {"prompt": "..."}')
    length = args.output_len or args.custom_output_len
    if length == -1:
        try:
            length = positive_size(fields.get("output_tokens"))
        except ValueError:
            raise ValueError("with --custom-output-len -1 it needs output_tokens, a whole number from 1") from None
    return Prompt(prompt.encode(errors="replace").decode(), len(prompt.split()), length)


def _sample_into(chosen: list[Prompt], rest: Iterable[Prompt], draws: random.Random) -> None:
    """Reservoir sampling: `chosen` starts as a file's first prompts, and ends as a shuffled sample of all."""
    for seen, prompt in enumerate(rest, len(chosen) + 1):
        if (place := draws.randrange(seen)) < len(chosen):
            chosen[place] = prompt
    draws.shuffle(chosen)


def _as_sent(prompt: Prompt, args: BenchArgs, text: Text) -> Prompt:
    """The chat route applies the template itself."""
    sent = prompt.text
    if text.template.exists and not (args.is_chat or args.skip_chat_template):
        rendered = text.template.render(ChatInput([{"role": "user", "content": sent}]))
        sent = rendered if isinstance(rendered, str) else text.tokenizer.decode(rendered)
    return prompt._replace(text=sent, tokens=text.count(sent))


def _sharegpt_prompts(args: BenchArgs, path: Path, text: Text | None, draws: random.Random) -> Iterator[Prompt]:
    if text is None:
        raise InputError("--dataset-name sharegpt needs a tokenizer: name one with --tokenizer", "tokenizer")
    try:
        chats = [entry.get("conversations", ()) for entry in read_json(path)]
        pairs = [(str(chat[0]["value"]), str(chat[1]["value"])) for chat in chats if len(chat) > 1]
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is not a list of ShareGPT's conversations", "dataset_path") from None
    if not args.disable_shuffle:
        draws.shuffle(pairs)
    asked = args.output_len or args.sharegpt_output_len
    for question, answer in pairs:
        tokens, length = text.count(question), asked or text.count(answer)
        is_long_enough = tokens >= _SHAREGPT_MIN_TOKENS and (asked or length >= _SHAREGPT_MIN_TOKENS)
        if is_long_enough and tokens <= _SHAREGPT_MAX_PROMPT_TOKENS and tokens + length <= _SHAREGPT_MAX_TOKENS:
            yield Prompt(question, tokens, length)
