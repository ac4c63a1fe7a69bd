"""`ActorkitSaver`, which keeps LangGraph's checkpoints in a system's store.

It uses three groups of keys in `System.records`. Each name in brackets is a digest,
so the name itself may have any length and any characters.

    langgraph/checkpoint/[thread]/[namespace]/id                 a checkpoint, without its values
    langgraph/value/[thread]/[namespace]/[channel, version]      one version of one channel
    langgraph/writes/[thread]/[namespace]/[id]/[task]/slot       what a task wrote in the next step
"""

from __future__ import annotations

import asyncio
import builtins
import re
import threading
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from typing import Any, TypeAlias, TypedDict, TypeVar

import anyio
from anyio.lowlevel import EventLoopToken, current_token
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    PendingWrite,
    get_checkpoint_id,
    get_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import ERROR

from ... import DataError, System

T = TypeVar("T")

_CHECKPOINTS, _VALUES, _WRITES = "langgraph/checkpoint/", "langgraph/value/", "langgraph/writes/"
_PAGE_SIZE = 100
# Checkpoints are sorted by id, so the id itself is in the key. LangGraph's ids are UUIDs.
_CHECKPOINT_ID = re.compile(r"[\w.:-]{1,100}", re.ASCII)

_Serialized: TypeAlias = Sequence[str]
"""The name of the serializer's format, and the data in Base64."""


class _StoredCheckpoint(TypedDict):
    thread: str
    namespace: str
    id: str
    parent: str | None
    run: str | None
    checkpoint: _Serialized
    metadata: _Serialized
    values: dict[str, str]
    """For each channel that may have a stored value, the last part of that value's key."""
    deltas: list[str]
    """The `DeltaChannel`s, whose values LangGraph rebuilds from earlier checkpoints' writes."""


class _StoredWrites(TypedDict):
    task: str
    task_path: str
    writes: list[tuple[int, str, _Serialized]]


class ActorkitSaver(BaseCheckpointSaver[str]):
    """A LangGraph checkpointer that uses the system's store.

    Pass it to `graph.compile(checkpointer=...)`, inside or outside an actor. Any text can be a
    thread id. The threads are kept in the system's records, so `actorkit migrate` copies them, and
    all nodes of a cluster share them. The saver does not lock a thread.

    Args:
        system: A system that has a store.
        path: Who owns the threads. Savers with different paths share no threads, and
            `system.erase(path)` deletes all the threads of a path. In a member of a family, pass
            `self.ref.path`, so that erasing the member also erases its threads.
        serde: LangGraph's serializer. The default loads only plain data and the classes that
            LangGraph lists as safe, such as messages, dates and UUIDs. Any other object comes back
            as plain data, and LangGraph logs a warning. Allow your own classes with
            `JsonPlusSerializer(allowed_msgpack_modules=[Order])`. If you set
            `LANGGRAPH_STRICT_MSGPACK=true`, LangGraph allows the classes of the graph's state by
            itself. The saver never stores pickle.

    Raises:
        TypeError: `system` is not a `System`, or `path` is not a path.
        ValueError: The system has no store.

    Every method raises `StoreError` if the store fails or has closed. A method that is cancelled
    has changed each thread completely or not at all.

    **Sync methods.** The methods without the prefix `a`, which `graph.invoke` uses, work in any
    thread except the event loop's. The saver must have been made on the system's event loop. With a
    `BackgroundSystem`, write `background.call(ActorkitSaver, background.value)`. LangGraph's async
    methods need asyncio, so on trio only its sync methods work.

    **Storage.** Checkpoints stay until you prune or delete their thread, or erase `path`. Each step
    stores a checkpoint, the writes of its nodes, and the whole value of each channel that has
    changed. An unchanged channel is not stored again. Reading the latest checkpoint takes the same
    number of reads however long the history is. A `DeltaChannel` also reads the checkpoints since
    its last snapshot. LangGraph's `TranscriptChannel`, which is in beta, is not supported: storing
    one raises `TypeError`.
    """

    def __init__(
        self, system: System, *, path: str = "langgraph", serde: SerializerProtocol | None = None
    ) -> None:
        if not isinstance(system, System):
            raise TypeError(f"ActorkitSaver takes the system from open_system, not {system!r:.100}")
        # By default, LangGraph would import and call whatever the stored data names.
        super().__init__(serde=serde or JsonPlusSerializer(allowed_msgpack_modules=None))
        self._records = system.records(path)
        self._loop_thread = threading.get_ident()
        self._loop: EventLoopToken | None = None
        with suppress(anyio.NoEventLoopError):
            self._loop = current_token()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Read a checkpoint with its values and its pending writes.

        Args:
            config: Has the `thread_id`, and may have a `checkpoint_ns` and a `checkpoint_id`.

        Returns:
            That checkpoint, or the latest one if there is no id. None if it does not exist.

        Raises:
            ValueError: The config has no `thread_id`.

        A cancelled call changes nothing.
        """
        place = _place_of(config)
        if not (id := get_checkpoint_id(config)):
            page = await self._records.scan(_CHECKPOINTS + place, limit=1, reverse=True)
            stored = page[0][1] if page else None
        elif _CHECKPOINT_ID.fullmatch(id := str(id)):
            stored = await self._records.get(_CHECKPOINTS + place + id)
        else:
            return None
        return None if stored is None else await self._load_checkpoint(place, stored)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """List checkpoints. Those of one thread and namespace come together, newest first.

        Args:
            config: Selects a thread, and perhaps a namespace and an id. None selects all threads.
            filter: Values that a checkpoint's metadata must have.
            before: Only checkpoints that are older than this one are listed.
            limit: The most checkpoints to list.

        Yields:
            Each checkpoint with its values and its pending writes.

        A cancelled call changes nothing.
        """
        given = (config or {}).get("configurable", {})
        only_id = given.get("checkpoint_id")
        before_id = get_checkpoint_id(before) if before else None
        prefix, start = _CHECKPOINTS, None
        if config and given.get("thread_id") is not None:
            if given.get("checkpoint_ns") is None:
                prefix += _folder(given["thread_id"])
            else:
                prefix += _place_of(config)
                if before_id and _CHECKPOINT_ID.fullmatch(before_id):
                    start = prefix + before_id
        if limit is not None and limit <= 0:
            return
        count = 0
        async for key, stored in self._scan(prefix, after=start, reverse=True):
            if (
                (only_id and stored["id"] != only_id)
                or (before_id and stored["id"] >= before_id)
                or given.get("checkpoint_ns") not in (None, _unescape(stored["namespace"]))
            ):
                continue
            if filter:
                metadata = self._load(stored["metadata"])
                if any(metadata.get(name) != value for name, value in filter.items()):
                    continue
            yield await self._load_checkpoint(_place_in(key), stored)
            if (count := count + 1) == limit:
                return

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and the values of the channels that have changed.

        Args:
            config: Has the thread, the namespace, and the id of the parent checkpoint.
            checkpoint: The checkpoint.
            metadata: Its metadata.
            new_versions: The channels that have changed since the parent.

        Returns:
            The config that selects the new checkpoint.

        Raises:
            ValueError: The checkpoint's id is not a short ASCII name, such as a UUID.
            TypeError: The serializer cannot convert a value.
            DataError: The serializer has used pickle.

        A cancelled call has stored the checkpoint with all its values, or has stored nothing.
        """
        if not _CHECKPOINT_ID.fullmatch(id := checkpoint["id"]):
            raise ValueError(f"a checkpoint's id is text such as a UUID, not {id!r:.100}")
        place, values = _place_of(config), checkpoint["channel_values"]
        metadata = get_checkpoint_metadata(config, metadata)
        deltas = [*metadata.get("counters_since_delta_snapshot", ())]
        stored = _StoredCheckpoint(
            thread=_escape(thread_of(config)),
            namespace=_escape(config["configurable"].get("checkpoint_ns") or ""),
            id=id,
            parent=get_checkpoint_id(config),
            run=str(metadata["run_id"]) if "run_id" in metadata else None,
            checkpoint=self._dump({**checkpoint, "channel_values": {}}),
            metadata=self._dump(metadata),
            # Most channels only trigger a node and are empty, so they need not be read.
            values={
                channel: _digest(channel, version)
                for channel, version in checkpoint["channel_versions"].items()
                if channel in values or channel in deltas
            },
            deltas=deltas,
        )
        changed = {
            _VALUES + place + _digest(channel, version): self._dump(values[channel])
            for channel, version in new_versions.items()
            if channel in values
        }
        await self._records.write({**changed, _CHECKPOINTS + place + id: stored})
        return _config_of(stored, id)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store what a task has written, so that the task need not run again.

        Args:
            config: Selects the checkpoint from which the task started.
            writes: Pairs of a channel and a value.
            task_id: The task's id.
            task_path: Orders the writes of different tasks.

        Raises:
            TypeError: The serializer cannot convert a value.
            DataError: The serializer has used pickle.

        A cancelled call has stored all the writes or none of them.
        """
        # A task may be cancelled after its node has written, and before its edges are chosen.
        # LangGraph would take such writes for a finished task, and end the graph there.
        if any(name == ERROR and isinstance(it, asyncio.CancelledError) for name, it in writes):
            return
        prefix = _writes_prefix(_place_of(config), get_checkpoint_id(config)) + _folder(task_id)
        # An error, interrupt or answer replaces the previous one, so it has a fixed slot. Other
        # writes must not replace earlier ones, so they get a slot that sorts after the others.
        new_slot = uuid6().hex
        records: dict[str, _StoredWrites] = {}
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            key = prefix + (str(index) if index < 0 else new_slot)
            if index < 0 or key not in records:
                records[key] = _StoredWrites(task=task_id, task_path=task_path, writes=[])
            records[key]["writes"].append((index, channel, self._dump(value)))
        await self._records.write(records)

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete all that is stored for a thread, in all its namespaces.

        Args:
            thread_id: The thread. It need not exist, and no graph may be running on it.

        A cancelled call has deleted the whole thread or nothing.
        """
        groups = _CHECKPOINTS, _VALUES, _WRITES
        await self._records.write({}, delete_prefixes=[it + _folder(thread_id) for it in groups])

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete the history of some threads, or the whole threads.

        Each call of a subgraph has its own namespace. So a thread with subgraphs keeps growing
        slowly until you delete it, even if you prune it.

        Args:
            thread_ids: The threads.
            strategy: "keep_latest" keeps the latest checkpoint of each namespace, and the earlier
                ones that a `DeltaChannel` still needs. "delete" keeps nothing.

        Raises:
            TypeError: `thread_ids` is one id and not a list.
            ValueError: The strategy is unknown.

        A cancelled call may have pruned only some of the threads. The others are unchanged.
        """
        _check_list("thread_ids", thread_ids)
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f'strategy is "keep_latest" or "delete", not {strategy!r:.100}')
        for thread_id in thread_ids:
            if strategy == "delete":
                await self.adelete_thread(thread_id)
                continue
            checkpoints = await self._checkpoints_of(_folder(thread_id))
            await self._keep_only(await self._needed_by_latest(checkpoints), checkpoints)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints of some runs. This reads the checkpoints of all the threads.

        Args:
            run_ids: Values of `run_id` in the checkpoints' metadata. A `DeltaChannel` loses what
                these runs wrote, also in later checkpoints.

        Raises:
            TypeError: `run_ids` is one id and not a list.

        A cancelled call may have finished only some of the threads. The others are unchanged.
        """
        _check_list("run_ids", run_ids)
        if not (runs := set(map(str, run_ids))):
            return
        places = {_place_in(key) async for key, it in self._scan(_CHECKPOINTS) if it["run"] in runs}
        for thread in sorted({place.partition("/")[0] for place in places}):
            checkpoints = await self._checkpoints_of(f"{thread}/")
            kept = {key for key, it in checkpoints.items() if it["run"] not in runs}
            await self._keep_only(kept, checkpoints)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread with its whole history, in one transaction.

        Args:
            source_thread_id: The thread to copy. If it does not exist, nothing happens.
            target_thread_id: The id of the new thread.

        Raises:
            ValueError: The target already has checkpoints.

        A cancelled call has copied the whole thread or nothing.
        """
        source, target = _folder(source_thread_id), _folder(target_thread_id)
        if await self._records.scan(_CHECKPOINTS + target, limit=1):
            raise ValueError(f"the thread {target_thread_id!r:.100} exists: delete it first")
        copies = {}
        # Checkpoints are read first, so that each has its values even if a graph is running.
        for group in (_CHECKPOINTS, _VALUES, _WRITES):
            async for key, stored in self._scan(group + source):
                if group == _CHECKPOINTS:
                    stored["thread"] = _escape(target_thread_id)
                copies[group + target + key.removeprefix(group + source)] = stored
        await self._records.write(copies)

    def get_next_version(self, current: str | None, channel: None) -> str:
        """Return a channel's next version, which differs between the forks of a thread.

        Args:
            current: The present version, or None for the first.
            channel: Not used.

        Returns:
            A version that sorts after `current`.
        """
        count = 0 if current is None else int(str(current).partition(".")[0])
        return f"{count + 1:012}.{uuid6().hex}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Call `aget_tuple` from a worker thread, and block until it returns or raises.

        Args:
            config: Has the `thread_id`, and may have a `checkpoint_ns` and a `checkpoint_id`.

        Returns:
            That checkpoint, or the latest one if there is no id. None if it does not exist.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        return self._from_thread(partial(self.aget_tuple, config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Call `alist` from a worker thread, and block until it returns or raises.

        Args:
            config: Selects a thread, and perhaps a namespace and an id. None selects all threads.
            filter: Values that a checkpoint's metadata must have.
            before: Only checkpoints that are older than this one are listed.
            limit: The most checkpoints to list.

        Returns:
            An iterator over the checkpoints, which have all been read already.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """

        async def collect() -> Sequence[CheckpointTuple]:
            return [
                it async for it in self.alist(config, filter=filter, before=before, limit=limit)
            ]

        return iter(self._from_thread(collect))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Call `aput` from a worker thread, and block until it returns or raises.

        Args:
            config: Has the thread, the namespace, and the id of the parent checkpoint.
            checkpoint: The checkpoint.
            metadata: Its metadata.
            new_versions: The channels that have changed since the parent.

        Returns:
            The config that selects the new checkpoint.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        return self._from_thread(partial(self.aput, config, checkpoint, metadata, new_versions))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Call `aput_writes` from a worker thread, and block until it returns or raises.

        Args:
            config: Selects the checkpoint from which the task started.
            writes: Pairs of a channel and a value.
            task_id: The task's id.
            task_path: Orders the writes of different tasks.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        self._from_thread(partial(self.aput_writes, config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        """Call `adelete_thread` from a worker thread, and block until it returns or raises.

        Args:
            thread_id: The thread. It need not exist, and no graph may be running on it.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        self._from_thread(partial(self.adelete_thread, thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Call `aprune` from a worker thread, and block until it returns or raises.

        Args:
            thread_ids: The threads.
            strategy: "keep_latest" or "delete".

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        self._from_thread(partial(self.aprune, thread_ids, strategy=strategy))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Call `adelete_for_runs` from a worker thread, and block until it returns or raises.

        Args:
            run_ids: Values of `run_id` in the checkpoints' metadata.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        self._from_thread(partial(self.adelete_for_runs, run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Call `acopy_thread` from a worker thread, and block until it returns or raises.

        Args:
            source_thread_id: The thread to copy. If it does not exist, nothing happens.
            target_thread_id: The id of the new thread.

        Raises:
            RuntimeError: This is the event loop's thread, or the saver was made outside that loop.
        """
        self._from_thread(partial(self.acopy_thread, source_thread_id, target_thread_id))

    def _from_thread(self, function: Callable[[], Coroutine[object, object, T]]) -> T:
        if self._loop is None:
            raise RuntimeError(
                "this ActorkitSaver was made outside the system's event loop, so only its async"
                " methods work. With a BackgroundSystem, write background.call(ActorkitSaver, ...)"
            )
        if threading.get_ident() == self._loop_thread:
            raise RuntimeError(
                "a sync method of ActorkitSaver would block the event loop: use graph.ainvoke and"
                " graph.aget_state, or call the graph in a worker thread"
            )
        return anyio.from_thread.run(function, token=self._loop)

    async def _scan(
        self, prefix: str, *, after: str | None = None, reverse: bool = False
    ) -> AsyncIterator[tuple[str, Any]]:
        while True:
            page = await self._records.scan(prefix, after=after, limit=_PAGE_SIZE, reverse=reverse)
            for record in page:
                yield record
            if len(page) < _PAGE_SIZE:
                return
            after = page[-1][0]

    async def _load_checkpoint(self, place: str, stored: _StoredCheckpoint) -> CheckpointTuple:
        checkpoint: Checkpoint = self._load(stored["checkpoint"])
        for channel, name in stored["values"].items():
            if (value := await self._records.get(_VALUES + place + name)) is not None:
                checkpoint["channel_values"][channel] = self._load(value)
        return CheckpointTuple(
            _config_of(stored, stored["id"]),
            checkpoint,
            self._load(stored["metadata"]),
            _config_of(stored, stored["parent"]) if stored["parent"] else None,
            await self._load_writes(_writes_prefix(place, stored["id"])),
        )

    async def _load_writes(self, prefix: str) -> builtins.list[PendingWrite]:
        first: dict[tuple[str, int], tuple[str, str, _Serialized]] = {}
        async for _, stored in self._scan(prefix):
            for index, channel, value in stored["writes"]:
                first.setdefault((stored["task"], index), (stored["task_path"], channel, value))
        in_order = sorted(first.items(), key=lambda it: writes_sort_key(it[1][0], *it[0]))
        return [(task, channel, self._load(value)) for (task, _), (_, channel, value) in in_order]

    async def _checkpoints_of(self, thread: str) -> dict[str, _StoredCheckpoint]:
        return {key: stored async for key, stored in self._scan(_CHECKPOINTS + thread)}

    async def _needed_by_latest(self, checkpoints: Mapping[str, _StoredCheckpoint]) -> set[str]:
        """Return the keys of the latest checkpoints, and of their ancestors back to a snapshot."""
        latest: dict[str, str] = {}
        # `update_state` may make a checkpoint that does not list its delta channels.
        deltas: dict[str, set[str]] = {}
        for key, each in checkpoints.items():
            latest[place := _place_in(key)] = key
            deltas.setdefault(place, set()).update(each["values"].keys() & each["deltas"])
        needed = set()
        for place, key in latest.items():
            without_snapshot = sorted(deltas[place])
            while stored := checkpoints.get(key):
                needed.add(key)
                without_snapshot = [
                    channel
                    for channel in without_snapshot
                    if channel not in stored["values"]
                    or await self._records.get(_VALUES + place + stored["values"][channel]) is None
                ]
                if not (without_snapshot and stored["parent"]):
                    break
                key = _CHECKPOINTS + place + stored["parent"]
        return needed

    async def _keep_only(self, kept: set[str], known: Mapping[str, _StoredCheckpoint]) -> None:
        """Delete the other known checkpoints, their writes, and the values that only they use."""

        def values_of(keys: Iterable[str]) -> set[str]:
            return {
                _VALUES + _place_in(key) + it
                for key in keys
                for it in known[key]["values"].values()
            }

        deleted = [key for key in known if key not in kept]
        await self._records.write(
            dict.fromkeys([*deleted, *sorted(values_of(deleted) - values_of(kept))]),
            delete_prefixes=[_writes_prefix(_place_in(key), known[key]["id"]) for key in deleted],
        )

    def _dump(self, value: object) -> _Serialized:
        format, data = serialize(self.serde, value)
        return format, b64encode(data).decode()

    def _load(self, serialized: _Serialized) -> Any:
        return self.serde.loads_typed((serialized[0], b64decode(serialized[1])))


def serialize(serde: SerializerProtocol, value: object) -> tuple[str, bytes]:
    format, data = serde.dumps_typed(value)
    if format.startswith("pickle"):
        raise DataError(f"a {type(value).__name__} needs pickle, which the store does not accept")
    return format, data


def thread_of(config: RunnableConfig) -> str:
    if (thread_id := config.get("configurable", {}).get("thread_id")) is None:
        raise ValueError('the config needs a thread: {"configurable": {"thread_id": "chat-1"}}')
    return str(thread_id)


def _digest(*names: object) -> str:
    # `ascii` quotes each name, and gives the same text in every version of Python.
    text = ascii([str(name) for name in names])
    return urlsafe_b64encode(blake2b(text.encode(), digest_size=21).digest()).decode()


def _escape(name: object) -> str:
    """JSON alone would join two surrogates into one character, which is another thread's id."""
    return str(name).encode("unicode_escape").decode()


def _unescape(text: str) -> str:
    return text.encode().decode("unicode_escape")


def _folder(name: object) -> str:
    return f"{_digest(name)}/"


def _place_of(config: RunnableConfig) -> str:
    """Return the *place*: the part of a key that stands for the thread and the namespace."""
    return _folder(thread_of(config)) + _folder(config["configurable"].get("checkpoint_ns") or "")


def _place_in(checkpoint_key: str) -> str:
    return checkpoint_key.removeprefix(_CHECKPOINTS).rpartition("/")[0] + "/"


def _writes_prefix(place: str, checkpoint_id: str | None) -> str:
    return _WRITES + place + _folder(checkpoint_id)


def _config_of(stored: _StoredCheckpoint, id: str) -> RunnableConfig:
    thread, namespace = _unescape(stored["thread"]), _unescape(stored["namespace"])
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _check_list(name: str, ids: Sequence[str]) -> None:
    if isinstance(ids, str):
        raise TypeError(f"{name} is a list: write [{ids!r:.100}]")
