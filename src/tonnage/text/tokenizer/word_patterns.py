"""The patterns by which byte-level BPE tokenizers split text into words, for files that do not state their own."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _uncased(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, ending: str = "", *, but: str = "", after_signs: str = r"\r\n/") -> str:
    """A capital letter after a small one starts a word. The letters of the class `but` are in no word."""
    upper, lower = (f"[{letters}&&[^{but}]]" if but else f"[{letters}]" for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


LLAMA3_WORDS = _uncased(r"\p{N}{1,3}")  # GLM-4's too
QWEN2_WORDS = _uncased(r"\p{N}")
QWEN3_5_WORDS = _uncased(r"\p{N}", letters=r"\p{L}\p{M}")
TEKKEN_WORDS = _cased(r"\p{N}")
O200K_WORDS = _cased(r"\p{N}{1,3}", ending=f"{_CONTRACTION}?")
KIMI_WORDS = r"\p{Han}+|" + _cased(r"\p{N}{1,3}", ending=f"{_CONTRACTION}?", but=r"\p{Han}", after_signs=r"\r\n")
