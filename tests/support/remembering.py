"""What the tests of memory share."""

from contextlib import asynccontextmanager

from actorkit import open_system
from actorkit.memory import Embedder, Memory

TOPICS = (("cat", "kitten"), ("car", "engine"), ("rain", "umbrella"))


class Topics(Embedder):
    """A stand-in that knows three topics. Real models are in tests/servers."""

    def __init__(self, name="topics", extra=0):
        super().__init__(name, retry=None)
        self.extra, self.is_away = extra, False

    async def embed(self, texts, *, is_query):
        if self.is_away:
            raise ConnectionError("away")
        rest = [0.01 if is_query else -0.01] + [0] * self.extra
        return [[any(it in text for it in words) for words in TOPICS] + rest for text in texts]


@asynccontextmanager
async def anns(store=None, **options):
    async with open_system(store=store) as system:
        yield Memory(**options).view(system, actor="ann")


def texts(notes):
    return [note.text for note in notes]
