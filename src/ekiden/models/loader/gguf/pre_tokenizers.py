"""How each byte-level tokenizer cuts text before merging, by its name in `tokenizer.ggml.pre`.

A file holds only that name. These are the original tokenizers' rules: llama.cpp approximates some
of the patterns, and never normalizes.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is in the vocabulary is one token
    add_bos: bool = False  # for files that do not say


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|{digits}|{punctuation}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_CL100K = PreTokenizer((_words(r"\p{N}{1,3}"),))
_LLAMA3 = replace(_CL100K, ignore_merges=True, add_bos=True)
_NEOX = PreTokenizer((_GPT2,), nfc=True)
_QWEN2 = PreTokenizer((_words(r"\p{N}"),), nfc=True)
_STARCODER = PreTokenizer((r"\p{N}", _GPT2))
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

PRE_TOKENIZERS = {
    "dbrx": _CL100K,
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": PreTokenizer((_GPT2,)),
    "gpt-4o": PreTokenizer((_cased_words(r"\p{N}{1,3}", f"(?i:{_CONTRACTION})?"),)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "mpt": _NEOX,
    "olmo": _NEOX,
    "qwen2": _QWEN2,
    "qwen35": PreTokenizer((_words(r"\p{N}", r"\p{L}\p{M}"),), nfc=True),
    "refact": _STARCODER,
    "smaug-bpe": _CL100K,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": PreTokenizer((_cased_words(r"\p{N}"),), ignore_merges=True, add_bos=True),
}
