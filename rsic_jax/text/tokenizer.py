"""The tokenizer for training and scoring.

Published caption scores are computed on the output of Stanford's Penn Treebank tokenizer, in lower
case and without punctuation. This module gives the same tokens without Java, including its quirks:
"don't" is `do n't`, "(" is `-lrb-`, and "3.5km" is two tokens though "35km" is one.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
NO_BREAK_SPACE = "\xa0"  # joins the parts of one token, as in "1 1/2"

_TOKEN_REPLACEMENTS = {"£": "#", "€": "$", "¢": "cents", "&amp;": "&", "&lt;": "<", "&gt;": ">"}
_TOKEN_REPLACEMENTS |= {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
_CHARACTER_REPLACEMENTS = str.maketrans(BRACKETS | {" ": NO_BREAK_SPACE})
_ASCII_QUOTES = str.maketrans(
    dict.fromkeys("\u2018\u2039", "`")
    | dict.fromkeys("\u2019\u203a", "'")
    | dict.fromkeys("“«", "``")
    | dict.fromkeys('"”»', "''")
)
_PUNCTUATION = re.compile(r"[,:;?!…\u2010-\u2015]|''?|``?|-{1,4}|\.+")

_APOSTROPHE = r"['\u2019]"
# An apostrophe, or a substitute for one inside a word.
_ANY_APOSTROPHE = r"['`\u2018\u2019]"
_LETTER = r"[^\W\d_]"
_ALNUM = r"[^\W_]"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
# A word such as o'clock, or any sequence of letters and digits.
_ELIDED = rf"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_ELIDED}(?:[-_\u2010\u2011]{_ELIDED})*"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])*"
_HYPHENATED = r"[A-Za-z\d][A-Za-z\d.,]{0,64}(?:-(?:[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z\d]+))+"
_SLASHED_PART = r"[A-Za-z\d]+(?:-[A-Za-z]+){0,2}"
_CLITIC = rf"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NEGATION = rf"[nN]{_ANY_APOSTROPHE}[tT]"
_FUSED_PREFIX = r"(?i:can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))"


def _join_alternatives(words: str) -> str:
    return "|".join(sorted(words.split(), key=len, reverse=True))


# Abbreviations that keep their period.
_CLOSING_ABBREVIATION = _join_alternatives(
    "etc al seq jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri "
    "ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla "
    "penn tenn va vt wis wisc wyo inc co cos corp pty ltd plc rt bancorp bhd assn univ intl sys "
    "tel est ext sq pte jr sr bros ph\\.d blvd rd esq bldg"
)
_US_STATE = _join_alternatives(
    "Az Ark Del Ill La Mass Miss Ore Pa Tex Wash"
)  # also words, hence the capital
_OPENING_ABBREVIATION = _join_alternatives(
    "mr mrs ms dr drs prof profs sen sens rep reps atty lt col gen messrs gov govs adm rev maj sgt "
    "cpl pvt capt st ste ave pres lieut hon brig cmdr pfc spc supt det mt ft adj adv asst assoc "
    "ens insp mlle mme msgr sfc vs cf ph alex wm jos cie treas invt elec natl mfg mtg dept"
)
_BEFORE_NUMBER = _join_alternatives("ca fig figs prop no nos art pp op")
# After one of these, the period of "an L." is taken to end a sentence.
_SENTENCE_START = _join_alternatives(
    r"A About According Additionally After An As At But Earlier He Her Here However If In It Last "
    r"Many More Mr\. Ms\. Now Once One Other Our She Since So Some Such That The Their Then There "
    r"These They This We When While What Yet You"
)

# At each position the longest match wins, and among equals the first. Where a rule has a group,
# only the group is the token; the rest is context, which counts towards the length.
_RULES = [
    re.compile(rule)
    for rule in (
        rf"({_FUSED_PREFIX})(?i:not|na|ta|me)",
        r"('[tT])(?i:is|was)",
        r"</?[A-Za-z][\w:.-]*(?: +[A-Za-z][\w:.-]*)* *>",  # <unk>
        r"&(?:amp|lt|gt);",
        rf"({_WORD}){_CLITIC}",
        rf"([A-Za-z]*[A-MO-Za-mo-z]){_NEGATION}",
        _WORD,
        r"(?i:c'mon|e'er|li'l|nat'l|nor'easter|somethin'|dunkin')",
        rf"(?i:{_APOSTROPHE}(?:n{_APOSTROPHE}|n(?![a-z])|em|till?|cause|[2-9]0s)|(?:[ldj]|ol){_APOSTROPHE})",
        rf"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*",  # ma'am
        rf"([yY]{_APOSTROPHE}){_LETTER}",
        r"""https?://[^\s"<>|()]+[^\s"<>|.!?(){},-]""",
        r"""[A-Za-z\d][^\s"<>|()]{0,64}@(?:[^\s"<>|().]+\.)*[^\s"<>|().]+""",
        rf"@[A-Za-z_]\w*|#{_LETTER}+",
        rf"({_CLITIC})[^A-Za-z]",
        rf"(?=\u2019){_CLITIC}",  # a curly apostrophe opens no quotation, whatever follows
        rf"({_NEGATION})[^A-Za-z]",
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"(?:\d{1,4}[- \xa0])?\d{1,4}/\d{1,4}",
        r"(?i:-[lr][rsc]b-|pro-|anti-|c\+\+|[cf]#)",
        rf"({_APOSTROPHE}\d\d)\s",
        rf"{_SLASHED_PART}(?:/{_SLASHED_PART}){{1,2}}",
        r"[A-Z]*\$",
        rf"((?:{_ALNUM}+\.){{1,9}}[xX])[\s.,?!]",  # version 2.x
        rf"((?i:{_BEFORE_NUMBER})\.)\s?\d",
        rf"([A-Za-z])\.\s+(?=[A-Z])(?i:{_SENTENCE_START})\s",
        rf"((?:(?i:{_CLOSING_ABBREVIATION})|(?=[A-Z])(?i:{_US_STATE}))\.)(?s:..)",
        rf"(?i:{_OPENING_ABBREVIATION})\.",
        rf"{_ACRONYM}\.",
        rf"({_WORD}\.)[,;:]",
        # A telephone number pattern, such as "20 300 400".
        r"(?:\(\d{2,3}\)\s?|\+{0,2}(?:\d{2,4}[- \xa0])?\d{2,4}[- \xa0])\d{3,4}[- \xa0]?\d{3,5}",
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z]",  # emoticons
        r"-+|\.{3,}|[?!]+|\*+|_+|#+|@+|<<|>>|''",
        rf"({_HYPHENATED}\.)[,;:]",
        _HYPHENATED,
        rf"({_COMPOUND}\.)[,;:]",
        _COMPOUND,
        r"[A-Z]+(?:[+&][A-Z]+)+",
        r"[`\u2018\u2019\u2039\u203a“”«»]{1,2}",
        r"\S",
    )
]
# Most captions are plain words between spaces, commas and periods, which need none of the rules.
_ABBREVIATION = (
    f"{_CLOSING_ABBREVIATION}|{_US_STATE}|{_OPENING_ABBREVIATION}|{_BEFORE_NUMBER}|[a-z]"
)
_SIMPLE_SPAN = re.compile(
    rf"(?:(?!{_FUSED_PREFIX})(?:[A-Za-z]+,?|[.,]|(?!(?i:{_ABBREVIATION})\.)[A-Za-z]+\.)\s+)+"
)
_SIMPLE_WORD = re.compile(r"[a-z]+")
_NOT_SPACE = re.compile(r"\S")
_CONTRACTION = re.compile(rf"{_CLITIC}|{_NEGATION}")


def tokenize(text: str) -> list[str]:
    """Returns lowercase tokens without punctuation. Letters of every script are preserved."""
    return list(_scan_tokens(text, next_text=""))


def tokenize_lines(texts: Sequence[str]) -> list[list[str]]:
    """Tokenizes captions that are scored together.

    pycocoevalcap tokenizes them as one file, so the start of a caption determines whether a
    preceding one that ends in "an L." keeps its period. Equal scores require the same behavior.
    """
    return [list(_scan_tokens(text, next_text)) for text, next_text in pairwise([*texts, ""])]


def detokenize(tokens: Iterable[str]) -> str:
    """Returns readable text that `tokenize` turns back into `tokens`."""
    symbols = {name: bracket for bracket, name in BRACKETS.items()}
    words: list[str] = []
    for token in tokens:
        word = symbols.get(token, token)
        if words and _should_join(words[-1], word):
            words[-1] += word
        else:
            words.append(word)
    return " ".join(words).replace(NO_BREAK_SPACE, " ")


def _should_join(left: str, right: str) -> bool:
    """Whether no space belongs between two words, and none is needed to tell them apart."""
    is_conventional = left[-1:] in "([{$" or right in ")]}%°" or _CONTRACTION.fullmatch(right)
    return bool(is_conventional) and tokenize(left + right) == tokenize(f"{left} {right}")


def _scan_tokens(text: str, next_text: str) -> Iterator[str]:
    text = unicodedata.normalize("NFC", text.replace("\N{SOFT HYPHEN}", "").replace("\n", " "))
    # The rules read `normalized`, which is aligned with `text` character by character.
    normalized = f"{text}\n{next_text[:20]}\n"
    if not (text.isascii() and text.isprintable()):
        normalized = "".join(map(_substitute_character, normalized))
    end = 0
    while token_start := _NOT_SPACE.search(normalized, end, len(text)):
        start = token_start.start()
        if span := _SIMPLE_SPAN.match(normalized, start, len(text) + 1):
            end = span.end()
            yield from _SIMPLE_WORD.findall(span[0].lower())
            continue
        match = _find_longest_match(normalized, start)
        end = match.end(match.lastindex or 0)
        token = text[start:end]
        ascii_token = token.translate(_ASCII_QUOTES)
        if _CONTRACTION.fullmatch(token) or not ascii_token.strip("'`"):
            token = ascii_token
        if not _PUNCTUATION.fullmatch(token):
            yield _TOKEN_REPLACEMENTS.get(token, token).translate(_CHARACTER_REPLACEMENTS).lower()


def _find_longest_match(normalized: str, position: int) -> re.Match[str]:
    matches = (rule.match(normalized, position) for rule in _RULES)
    return max(filter(None, matches), key=re.Match.end)


def _substitute_character(character: str) -> str:
    """Returns a substitute for a character that `re` would assign to the wrong class."""
    category = unicodedata.category(character)
    if category[0] == "M" or character in "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}":
        return "é"  # accents, vowel signs and joiners are part of their word
    if category == "No":
        return "§"  # ² and ½ are not
    if category[0] == "C" or (category == "So" and ord(character) > 0xFFFF):
        return "\t"  # control characters and emoji are dropped
    return character
