"""Making users' text safe to show in a log, a message or a terminal."""


def printable(text: str) -> str:
    """`text` on one line, with control characters and stray bytes written as escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
