"""Patterns for the text around the engine's messages: figures in prose, workers' names, and where replies begin."""

import re

_FRACTION = r"(?:0?\.\d{1,4}|1\.0{1,4}(?!\d)|\d\d(?=%))"
UTILIZATION = re.compile(
    r"(?:gpu[-_ ]?mem(?:ory)?[-_ ]?util(?:i[sz]ation)?|mem[-_]?fraction[-_]?static)"
    r"([^\d\n.]{0,24}|\W{0,4}\n +value\W{1,4})"
    rf"(?<!\d)({_FRACTION}(?:%?(?:,| and| or| to| ?/) ?{_FRACTION}){{0,6}}|(?<=[= ])1(?![\d.,%]\d|\w))",
    re.IGNORECASE,
)
# The engines' advice, and a helper's, names a utilization that has not been tried.
_ADVICE_BEFORE = re.compile(
    r"(?:equivalent to|as before, increase|\btry\b(?! it)[\w ]{0,20})[-` ]{0,4}$", re.IGNORECASE
)
_ADVICE_BETWEEN = re.compile(r"more than|above|e\.g|like")

SETTING = re.compile(
    r"(?:(?P<tensor>tensor[-_]?parallel[-_]?size)|(?P<pipeline>pipeline[-_]?parallel[-_]?size)"
    r"""|(?P<max_num_seqs>max[-_]?num[-_]?seqs))[`'"]?[ =:,]{1,3}['"]?(\d{1,4})\b""",
    re.IGNORECASE,
)
WORKER = re.compile(
    r"(?:\[rank|VllmWorker rank=|VllmWorker TP|Worker_TP|\d TP(?=\d{1,3}[] ]))(?P<rank>\d{1,3})"
    r"|(?:VllmWorkerProcess|RayWorker(?:Wrapper|Vllm)) pid[= ](?P<worker_pid>\d{1,9})"
)

# How GitHub's pages and its command line head a comment.
COMMENT = re.compile(
    r"^[#* ]{0,6}(?:@?[\w-]{1,39}(?:\[bot\])?\*{0,2} )?"
    r"(?:commented(?: on | \d| last | yesterday|:? *$)|\u00b7 comment\b)"
    r"|^author:\s+\S+\nassociation:|^(?:#{1,6}|-{2,9}|={2,9}) ?(?i:comments?|reply)\b",
    re.MULTILINE,
)
# How others begin in a thread that was pasted without those. The poster may write so too.
SAME_HERE = re.compile(
    r"^[^\n]{0,40}?(?:\b(?:same|similar) (?:issue|problem|error|here)\b|\bme too\b|\bworks? for me\b"
    r"|\u540c\u95ee|[\u540c\u4e00]\u6837\u7684\u95ee\u9898)|^\+1\b",
    re.MULTILINE | re.IGNORECASE,
)


def read_utilizations(match: re.Match[str]) -> list[float]:
    """The values in a match of UTILIZATION that were tried."""
    before = match.string[max(0, match.start() - 40) : match.start()].rpartition("\n")[2]
    if _ADVICE_BEFORE.search(before) or _ADVICE_BETWEEN.search(match[1]):
        return []
    numbers = map(float, re.findall(r"\d*\.?\d+", match[2]))
    return [number / 100 if number > 1 else number for number in numbers if number > 0]
