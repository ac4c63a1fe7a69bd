"""A real embedding model, which the first run downloads."""

import pytest

from actorkit.memory import LocalEmbedder
from remembering import anns, texts

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


async def test_a_paraphrase_is_found_and_an_unrelated_query_finds_nothing():
    async with anns(embedder=LocalEmbedder()) as memory:
        await memory.remember_all(["The physician arrives at noon", "Invoices are due monthly"])
        assert texts(await memory.search("When does a doctor come?", 1)) == [
            "The physician arrives at noon"
        ]
        assert await memory.search("volcanic basalt") == []
        assert await memory.reembed() == 0


def test_an_unknown_model_is_refused_at_once():
    with pytest.raises(ValueError, match="list_supported_models"):
        LocalEmbedder("nobody/nothing")
