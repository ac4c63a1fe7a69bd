"""The same catalogue in PostgreSQL: full-text search and pgvector gather the candidates."""

from __future__ import annotations

import json
import struct
from base64 import b64decode
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...codec import dumps
from ...core import Runtime
from ...store import VECTORS, Record, index_form, kinds
from ..notes import note_from
from .catalogue import Catalogue
from .ranking import REACH, Entry, Pool, Probe, rarity
from .words import telling

if TYPE_CHECKING:
    from ...store import Connection, PostgresConnections

_AT_ONCE = 500
_TWINS, _TERMS_OF_A_TWIN = 8, 32
_LIVE = "notes.owner = $1 AND (notes.expires IS NULL OR notes.expires > $2)"
_ADMITTED = f"{_LIVE} AND (cardinality($3::text[]) = 0 OR kind = ANY($3)) AND tags @> $4::text[]"
_SIDE = f"""(SELECT key FROM notes WHERE {_LIVE} AND source = it.source AND key {{}} it.key
    ORDER BY key {{}} LIMIT {REACH})"""


class PostgresCatalogue(Catalogue):
    def __init__(self, runtime: Runtime, link: PostgresConnections) -> None:
        super().__init__(runtime)
        self._link, self._fetch = link, link.fetch
        self._pgvector = ""
        """The quoted name of the extension's schema, once the table of vectors exists."""

    async def gather(self, owner: str, model: str, probe: Probe) -> tuple[Pool, int]:
        await self._catch_up(owner := index_form(owner))
        live = owner, self._runtime.now()
        admitted = *live, list(probe.kinds), list(map(dumps, probe.tags))
        [(size, length)] = await self._fetch(
            f"SELECT count(*), sum(length) FROM notes WHERE {_LIVE}", *live
        )
        pool, usable = Pool(size=size, length=length or 0), size
        counts = await self._fetch(
            f"SELECT (SELECT count(*) FROM notes WHERE {_LIVE} AND terms @@ term::tsquery)"
            " FROM unnest($3::text[]) AS term",
            *(*live, _quoted(probe.terms)),
        )
        pool.frequencies.update({term: it[0] for term, it in zip(probe.terms, counts, strict=True)})
        weights = [rarity(pool.frequencies[term], size) for term in probe.terms]
        rankings = [await self._by_words(admitted, probe.terms, weights, probe.candidates)]
        like = "" if probe.vector is None else _as_text(probe.vector)
        if like:
            await self._catch_up_with_vectors(owner)
            comparable, distance = self._vector_clauses()
            sql = f"SELECT key {comparable} ORDER BY {distance} LIMIT $7"
            rankings.append(
                [it[0] for it in await self._fetch(sql, *admitted, model, like, probe.candidates)]
            )
            sql = f"SELECT count(*) {comparable}"
            [(usable,)] = await self._fetch(sql, *live, [], [], model, like)
        near = await self._neighbours(live, [id for ids in rankings for id in ids])
        leading = {
            it for ids in rankings for id in ids[: probe.candidates // 5] for it in near.get(id, ())
        }
        near |= await self._neighbours(live, [*leading - near.keys()])
        pool.entries = await self._entries(
            owner, {*near, *(it for ids in near.values() for it in ids)}
        )
        known = pool.entries
        pool.neighbours = {
            id: [it for it in ids if it in known]
            for id, ids in near.items()
            if id in known and probe.admits(known[id].note)
        }
        if like:
            sql = f"SELECT key, -({distance}) {comparable} AND key = ANY($7)"
            pool.similarities = dict(
                await self._fetch(sql, *live, [], [], model, like, list(known))
            )
        return pool, size - usable

    async def twins_of(
        self, owner: str, model: str, entries: Sequence[Entry]
    ) -> tuple[list[list[Entry]], int]:
        await self._catch_up(owner := index_form(owner))
        live, found = (owner, self._runtime.now()), []
        [(size,)] = await self._fetch(f"SELECT count(*) FROM notes WHERE {_LIVE}", *live)
        for entry in entries:
            terms = list(dict.fromkeys(telling(entry.terms) or entry.terms))[:_TERMS_OF_A_TWIN]
            found.append(
                await self._by_words((*live, [], []), terms, [1] * len(terms), _TWINS)
                if size
                else []
            )
        known = await self._entries(owner, {id for ids in found for id in ids})
        return [[known[id] for id in ids if id in known] for ids in found], size

    def _vector_clauses(self) -> tuple[str, str]:
        """The SQL for the notes whose vectors can be compared with `$6`, and for their distance."""
        pgvector = self._pgvector
        query = f"$6::text::{pgvector}.halfvec"
        comparable = f"""FROM vectors JOIN notes USING (owner, key)
            WHERE {_ADMITTED} AND model = $5 AND is_embedded
            AND {pgvector}.vector_dims(embedding) = (SELECT {pgvector}.vector_dims({query}))"""
        return comparable, f"embedding OPERATOR({pgvector}.<#>) (SELECT {query})"

    async def _by_words(
        self, admitted: Sequence[Any], terms: list[str], weights: Sequence[float], limit: int
    ) -> list[str]:
        rows = await self._fetch(
            "SELECT key FROM unnest($5::text[], $6::float8[]) AS asked (term, weight)"
            f" JOIN notes ON terms @@ term::tsquery WHERE {_ADMITTED}"
            " GROUP BY key ORDER BY sum(weight) DESC, key DESC LIMIT $7",
            *(*admitted, _quoted(terms), weights, limit),
        )
        return [row[0] for row in rows]

    async def _neighbours(self, live: tuple[str, float], ids: list[str]) -> dict[str, list[str]]:
        sides = f"{_SIDE.format('<', 'DESC')} UNION ALL {_SIDE.format('>', '')}"
        sql = f"SELECT key, ARRAY({sides}) FROM notes AS it WHERE owner = $1 AND key = ANY($3)"
        return dict(await self._fetch(sql, *live, ids))

    async def _entries(self, owner: str, ids: set[str]) -> dict[str, Entry]:
        sql = "SELECT * FROM records WHERE owner = $1 AND kind = $2 AND key = ANY($3)"
        rows = await self._fetch(sql, owner, kinds.NOTE, list(ids))
        return await self.work(20 * len(rows), partial(_entries_in, rows))

    async def _behind(self, owner: str, kind: str, test: str) -> list[Any]:
        return await self._fetch(
            f"SELECT records.*, notes.key AS id, revision FROM notes LEFT JOIN records"
            " ON (records.owner, records.kind, records.key) = (notes.owner, $2, notes.key)"
            f" WHERE notes.owner = $1 AND {test} LIMIT {_AT_ONCE}",
            *(owner, kind),
        )

    async def _catch_up(self, owner: str) -> None:
        sql = """UPDATE notes SET terms = array_to_tsvector($4), length = $5, kind = $6, tags = $7,
            source = $8, expires = $9 WHERE owner = $1 AND key = $2 AND revision = $3"""
        while rows := await self._behind(owner, kinds.NOTE, "terms IS NULL AND data IS NOT NULL"):
            entries, values = await self.work(20 * len(rows), partial(_entries_in, rows)), []
            for row in rows:
                note, terms, length = entries[row["id"]]
                source = dumps(note.source) if note.kind == "note" and note.source else None
                own = (
                    list(set(terms)),
                    length,
                    note.kind,
                    list(map(dumps, note.tags)),
                    source and index_form(source),
                    note.expires,
                )
                values.append((owner, note.id, row["revision"], *own))
            await self._link.run(partial(_for_each, sql, values))

    async def _catch_up_with_vectors(self, owner: str) -> None:
        self._pgvector = self._pgvector or await self._link.run(_create_vector_table)
        sql = f"""WITH caught AS (
            UPDATE notes SET is_embedded = true
                WHERE owner = $1 AND key = $2 AND revision = $3 RETURNING 1
        ) INSERT INTO vectors SELECT $1, $2, $4, $5::text::{self._pgvector}.halfvec FROM caught
            ON CONFLICT (owner, key) DO UPDATE SET model = $4, embedding = excluded.embedding"""
        while rows := await self._behind(owner, kinds.VECTOR, "NOT is_embedded"):
            values = await self.work(20 * len(rows), partial(_vectors_in, owner, rows))
            await self._link.run(partial(_for_each, sql, values))


async def _create_vector_table(connection: Connection) -> str:
    """Returns the schema of pgvector, which hosting services install in various places."""
    find = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('actorkit vectors'))")
        if await connection.fetchval(find) is None:
            await connection.execute("CREATE EXTENSION vector SCHEMA public")
        pgvector: str = await connection.fetchval(find)
        await connection.execute(VECTORS.format(pgvector=pgvector))
    return pgvector


async def _for_each(sql: str, values: list[Any], connection: Any) -> None:
    await connection.executemany(sql, sorted(values, key=lambda each: each[1]))


def _entries_in(rows: list[Any]) -> dict[str, Entry]:
    return {row["key"]: Entry.of(note_from(Record(*row[:6]))) for row in rows}


def _vectors_in(owner: str, rows: list[Any]) -> list[Any]:
    """A note without a vector gets one of no model, so that it is not looked at again."""
    stored = (json.loads(row["data"]) if row["data"] else ("", "AAA=") for row in rows)
    pairs = zip(rows, stored, strict=True)
    return [
        (owner, it["id"], it["revision"], model, _as_text(b64decode(text)))
        for it, (model, text) in pairs
    ]


def _as_text(vector: bytes) -> str:
    return dumps(struct.unpack(f"<{len(vector) // 2}e", vector))


def _quoted(terms: list[str]) -> list[str]:
    """A term has only letters and digits."""
    return [f"'{term}'" for term in terms]
