"""The tables of a PostgreSQL store, and the migrations from each format to the next."""

from collections.abc import Sequence

from .interface import Change, Delete, DeleteAll, Expect, Expire, Record
from .postgres_names import index_form, index_range, name_columns

CONFLICT = "AK001"

# A schema's format is the number of migrations that it has had. Never edit a migration: add one.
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
    # Names of any length: see postgres_names.py. postgres_migrations.py rewrites the long ones.
    f"""
ALTER TABLE records ADD long_owner text COLLATE "C", ADD long_kind text COLLATE "C",
    ADD long_key text COLLATE "C";
DELETE FROM notes WHERE length(owner) > 200;
UPDATE notes SET terms = NULL WHERE length(source) > 200;

-- Without this function, a node of the old version that has lost its lock can write nothing.
DROP FUNCTION apply(text, bigint, text[], text[], text[], text[], text[], float8[], float8[]);
CREATE FUNCTION apply_changes(
    writer text, number bigint, verbs text[], owners text[], kinds text[], keys text[],
    long_owners text[], long_kinds text[], long_keys text[], datas text[], dues float8[],
    expiries float8[], last_keys text[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    it record;
    stored text;
BEGIN
    INSERT INTO commits VALUES (writer, number, now()) ON CONFLICT (lane)
        DO UPDATE SET serial = number, time = now() WHERE commits.serial < number;
    IF NOT FOUND THEN RETURN; END IF;
    FOR it IN SELECT * FROM unnest(
        verbs, owners, kinds, keys, long_owners, long_kinds, long_keys, datas, dues, expiries,
        last_keys
    ) AS change (
        verb, owner, kind, key, long_owner, long_kind, long_key, data, due, expires, last_key
    )
    LOOP
        IF it.verb = 'put' THEN
            INSERT INTO records VALUES (
                it.owner, it.kind, it.key, it.data, it.due, it.expires,
                it.long_owner, it.long_kind, it.long_key
            ) ON CONFLICT (owner, kind, key)
                DO UPDATE SET data = it.data, due = it.due, expires = it.expires;
        ELSIF it.verb = 'delete' THEN  -- The whole bounds are in long_key and data.
            DELETE FROM records WHERE owner = it.owner AND kind = it.kind
                AND key BETWEEN it.key AND it.last_key
                AND coalesce(long_key, key) BETWEEN it.long_key AND it.data;
        ELSIF it.verb = 'delete all' THEN
            DELETE FROM records WHERE owner = it.owner;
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
""",
    # `repeats` has the count of each term that occurs more than once. The digests find duplicates.
    """
ALTER TABLE notes ADD repeats jsonb, ADD text_digest text, ADD title_digest text;
UPDATE notes SET terms = NULL;
CREATE INDEX ON notes (text_digest, owner);
""",
    # Format 4 has the same tables. An older node would ignore a family's `shards` record and run
    # members that other nodes are running, so the higher number keeps that node out.
    "SELECT 1",
]

APPLY_CHANGES = "SELECT apply_changes($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"

# This table is created when an embedder is first used, so pgvector is not needed until then.
# `{pgvector}` stands for the schema of the extension.
VECTORS = """
CREATE TABLE IF NOT EXISTS vectors (
    owner text COLLATE "C", key text COLLATE "C", model text NOT NULL,
    embedding {pgvector}.halfvec NOT NULL,
    PRIMARY KEY (owner, key), FOREIGN KEY (owner, key) REFERENCES notes ON DELETE CASCADE
);
"""

Field = str | float | None


def lock_name(schema: str) -> str:
    """The advisory lock that a system holds, or that the nodes of a cluster share."""
    return f"actorkit {schema}"


def columns_of(changes: Sequence[Change]) -> list[tuple[Field, ...]]:
    """The arguments of `apply_changes`, from `verbs` on."""
    return list(zip(*map(_row_of, changes), strict=True))


def _row_of(change: Change) -> tuple[Field, ...]:
    if isinstance(change, Record):
        return "put", *name_columns(*change[:3]), change.data, change.due, change.expires, None
    if isinstance(change, Expect):
        return "expect", *name_columns(*change[:3]), change.data, None, None, None
    if isinstance(change, Delete):
        low, high = index_range(change.first, change.last)
        names = index_form(change.owner), index_form(change.kind), low, None, None, change.first
        return "delete", *names, change.last, None, None, high
    if isinstance(change, DeleteAll):
        return "delete all", *name_columns(change.owner, "", ""), None, None, None, None
    if isinstance(change, Expire):
        return "expire", *name_columns(change.owner, change.kind, ""), None, None, change.when, None
    return "dismiss", *name_columns("", "", str(change.id)), None, None, None, None
