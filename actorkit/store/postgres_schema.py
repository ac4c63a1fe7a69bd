"""The tables of a PostgreSQL store, and the way from each format to the next."""

from collections.abc import Sequence
from typing import Any

from ..core.store import Change
from .schema import row_of

CONFLICT = "AK001"

# A schema's format is the number of these that it has been through. Never edit one: add another.
MIGRATIONS = [
    f"""
CREATE TABLE records (
    owner text COLLATE "C", kind text COLLATE "C", key text COLLATE "C", data text NOT NULL,
    due float8, expires float8, PRIMARY KEY (owner, kind, key)
) WITH (fillfactor = 80);
CREATE INDEX ON records (owner, due) WHERE due IS NOT NULL;
CREATE INDEX ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE inbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, data text NOT NULL,
    time float8 NOT NULL DEFAULT extract(epoch FROM now())
);
-- The last commit of each writer. So one whose answer was lost can be sent again.
CREATE TABLE commits (lane text PRIMARY KEY, serial bigint NOT NULL, time timestamptz NOT NULL);

CREATE FUNCTION apply(
    writer text, number bigint, verbs text[], owners text[], kinds text[], keys text[],
    datas text[], dues float8[], expiries float8[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    it record;
    stored text;
BEGIN
    INSERT INTO commits VALUES (writer, number, now()) ON CONFLICT (lane)
        DO UPDATE SET serial = number, time = now() WHERE commits.serial < number;
    IF NOT FOUND THEN RETURN; END IF;
    FOR it IN SELECT * FROM unnest(verbs, owners, kinds, keys, datas, dues, expiries)
        AS change (verb, owner, kind, key, data, due, expires)
    LOOP
        IF it.verb = 'put' THEN
            INSERT INTO records VALUES (it.owner, it.kind, it.key, it.data, it.due, it.expires)
                ON CONFLICT (owner, kind, key)
                DO UPDATE SET data = it.data, due = it.due, expires = it.expires;
        ELSIF it.verb = 'delete' THEN
            DELETE FROM records
                WHERE owner = it.owner AND kind = it.kind AND key BETWEEN it.key AND it.data;
        ELSIF it.verb = 'expire' THEN
            UPDATE records SET expires = it.expires
                WHERE owner = it.owner AND kind = it.kind AND expires IS NULL;
        ELSIF it.verb = 'expect' THEN
            IF it.data IS NULL THEN  -- There is no row to lock.
                PERFORM pg_advisory_xact_lock(hashtextextended(it.owner || it.kind || it.key, 0));
            END IF;
            SELECT data INTO stored FROM records
                WHERE owner = it.owner AND kind = it.kind AND key = it.key FOR NO KEY UPDATE;
            IF stored IS DISTINCT FROM it.data THEN RAISE SQLSTATE '{CONFLICT}'; END IF;
        ELSE
            DELETE FROM inbox WHERE id = it.key::bigint;
            IF NOT FOUND THEN RAISE SQLSTATE '{CONFLICT}'; END IF;
        END IF;
    END LOOP;
END $$;

-- What memory is searched by. It follows the records: `terms` is NULL until a search fills it in.
CREATE TABLE notes (
    owner text COLLATE "C", key text COLLATE "C", revision bigint NOT NULL DEFAULT 0,
    terms tsvector, length int, kind text, tags text[], source text, expires float8,
    is_embedded bool NOT NULL DEFAULT false, PRIMARY KEY (owner, key)
);
CREATE INDEX ON notes USING gin (terms);
CREATE INDEX ON notes (owner) WHERE terms IS NULL;
CREATE INDEX ON notes (owner) WHERE NOT is_embedded;
CREATE INDEX ON notes (owner, source, key) WHERE source IS NOT NULL;
CREATE FUNCTION follow_note() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'DELETE' AND OLD.kind = 'note' THEN
        DELETE FROM notes WHERE owner = OLD.owner AND key = OLD.key;
    ELSIF TG_OP = 'DELETE' THEN
        UPDATE notes SET is_embedded = false, revision = revision + 1
            WHERE owner = OLD.owner AND key = OLD.key;
    ELSE
        INSERT INTO notes (owner, key) VALUES (NEW.owner, NEW.key) ON CONFLICT (owner, key)
            DO UPDATE SET terms = NULL, is_embedded = false, revision = notes.revision + 1;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER note_written AFTER INSERT OR UPDATE ON records
    FOR EACH ROW WHEN (NEW.kind IN ('note', 'vector')) EXECUTE FUNCTION follow_note();
CREATE TRIGGER note_deleted AFTER DELETE ON records
    FOR EACH ROW WHEN (OLD.kind IN ('note', 'vector')) EXECUTE FUNCTION follow_note();
""",
]

# Made when an embedder is first used, so that a server without pgvector will do until then.
VECTORS = """
SELECT pg_advisory_xact_lock(hashtext('actorkit vectors'));
CREATE EXTENSION IF NOT EXISTS vector SCHEMA public;
CREATE TABLE IF NOT EXISTS vectors (
    owner text COLLATE "C", key text COLLATE "C", model text NOT NULL, embedding halfvec NOT NULL,
    PRIMARY KEY (owner, key), FOREIGN KEY (owner, key) REFERENCES notes ON DELETE CASCADE
);
"""


def columns_of(changes: Sequence[Change]) -> list[Sequence[Any]]:
    verbs, owners, kinds, keys, *others = zip(*map(row_of, changes), strict=True)
    return [verbs, owners, kinds, [str(key) for key in keys], *others]
