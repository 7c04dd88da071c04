"""Repairs the misdecoded quotes and dashes of TinyStories."""

# UTF-8 that was once read as Windows-1252. The closing quote's last byte has no letter there, so it may be gone.
_MISREAD = {mark.encode().decode("cp1252"): mark for mark in "“‘’–—…é"} | {"â€\x9d": "”", "â€": "”"}


def repair_story(story: str) -> str:
    for misread, mark in _MISREAD.items():
        story = story.replace(misread, mark)
    return story.strip()
