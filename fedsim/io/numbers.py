"""Numbers as spreadsheets write them in any country. A mark that could mean two things proves nothing."""

import pyarrow as pa
import pyarrow.compute as pc

EITHER_MARK = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}( ?\pL+)?$"
"""Such as 1,234."""
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SPACE = "[ '’\xa0\u202f]"


def _only_with(mark: str, other: str) -> str:
    """Matches the numbers whose decimal mark can only be `mark`."""
    forms = (
        rf"\d*{mark}(\d\d?|\d{{4,}})([eE][-+]?\d+)?",
        rf"(0|\d{{4,}}){mark}\d+",
        rf"\d+(({other}|{_SPACE})\d{{3}})+{mark}\d+",
        rf"\d+({other}\d{{3}}){{2,}}",
    )
    return rf"^[-+]?({'|'.join(forms)})( ?\pL+)?$"


_PROVES_MARK = {".": _only_with(r"\.", ","), ",": _only_with(",", r"\.")}


def any_match(text: pa.Array | pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def proven_mark(text: pa.Array | pa.ChunkedArray) -> str | None:
    counts = {mark: pc.sum(pc.match_substring_regex(text, _PROVES_MARK[mark])).as_py() or 0 for mark in ".,"}
    return max(counts, key=lambda mark: counts[mark]) if any(counts.values()) else None


def lenient_numbers(text: pa.Array, mark: str, unit: str) -> pa.Array:
    """A cell may repeat the unit that ends its column's name."""
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
    if unit.isascii() and unit.isalpha():
        text = pc.replace_substring_regex(text, rf"(?i) ?{unit}$", "")
    thousands = "[ '’,]" if mark == "." else "[ '’.]"
    grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark}]\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, thousands, ""), text)
    text = pc.replace_substring(text, mark, ".")
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
