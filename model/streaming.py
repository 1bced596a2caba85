"""Text that arrives a token at a time, released only once nothing later can change it."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character, and anything that may turn out to be the start of a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stop = [string for string in stop if string]
        self.stopped = False
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, data: bytes, last: bool = False) -> str:
        """The text that these bytes release."""
        text = self._held + self._characters.decode(data, final=last)
        if found := [text.index(string) for string in self.stop if string in text]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if last else len(text) - unfinished_length(text, self.stop)
        self._held = text[safe:]
        return text[:safe]


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that is the beginning of a marker."""
    lengths = (n for marker in markers for n in range(1, min(len(marker), len(text) + 1)) if text.endswith(marker[:n]))
    return max(lengths, default=0)
