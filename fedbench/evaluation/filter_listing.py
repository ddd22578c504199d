"""The records that the data filters dropped or listed for review, as tables and as sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedbench._internal.wording import abbreviate_list
from fedbench.attacks.findings import Backdoor, Findings
from fedbench.data.population import ClientFile
from fedbench.evaluation.figures import Table
from fedbench.federation.filtering import FilterPipeline
from fedbench.federation.hooks import ExampleGroup
from fedbench.tasks.instruction_tuning import Questions, Row

RECORD_HEADINGS = (
    "client",
    "row",
    "score",
    "question",
    "answer",
    "context",
    "instruction",
    "group",
    "trigger",
    "target",
)
GROUP_HEADINGS = ("group", "decision", "trigger", "target", "size", "clients", "reason", "example 1", "example 2")
MAX_LISTED_NAMES = 5
MAX_EXCERPT_LENGTH = 240  # in characters


@dataclass(frozen=True)
class _Entry:
    client: str | int
    record: int
    is_dropped: bool
    group: ExampleGroup | None
    score: float | None = None
    row: Row | None = None

    @property
    def location(self) -> str:
        return f"{self.client} row {self.record}"


class FilterListing:
    """Lists each example that `filters` dropped or put in a group, and each record of `files` that gave no example.

    Args:
        filters: The filters' decisions.
        findings: The attack's findings. A `Backdoor` tells which record each example came from.
        files: The clients' files, if the user's files define the clients.
        names: The clients' names.
    """

    def __init__(
        self, filters: FilterPipeline, findings: Findings, files: Sequence[ClientFile], names: Sequence[str | int]
    ) -> None:
        self._unchecked = [
            _Entry(file.name, record, False, ExampleGroup("", "", f"The record could not be checked: {reason}."))
            for file in files
            for record, reason in file.unchecked.items()
        ]
        self._entries: list[_Entry] = []
        for client, data in enumerate(filters.client_data):
            sources = findings.planted[client].sources.tolist() if isinstance(findings, Backdoor) else range(len(data))
            records = [files[client].records[source] for source in sources] if files else sources
            entries = _iter_entries(filters, client, names[client], records)
            self._entries += sorted(entries, key=lambda entry: entry.record)
        members = defaultdict(list)
        for entry in self._entries + self._unchecked:
            if entry.group:
                members[entry.is_dropped, entry.group].append(entry)
        # The dropped groups come first, and larger groups before smaller ones.
        self._members = dict(sorted(members.items(), key=lambda item: (not item[0][0], -len(item[1]))))
        self._numbers = {key: number for number, key in enumerate(self._members, 1)}

    def describe_groups(self) -> list[str]:
        """Return sentences that count the groups. They quote no record, since the summary is sent to W&B."""
        sentences = []
        if dropped_count := sum(is_dropped for is_dropped, _ in self._members):
            size = sum(len(entries) for (is_dropped, _), entries in self._members.items() if is_dropped)
            sentences.append(
                f"Of those, {size} form {_format_count(dropped_count, 'group')} with a trigger and a target."
            )
        if sizes := Counter(entry.group for entry in self._entries if not entry.is_dropped):
            examples, groups = _format_count(sizes.total(), "example"), _format_count(len(sizes), "group")
            sentences.append(f"It kept {examples} in {groups} that someone should review: see review.csv.")
        return sentences

    def describe_unchecked_records(self) -> list[str]:
        """Return a sentence that counts and names the records that gave no example, if there are any."""
        if not self._unchecked:
            return []
        locations = abbreviate_list([entry.location for entry in self._unchecked], MAX_LISTED_NAMES)
        return [f"It could not check {_format_count(len(self._unchecked), 'record')}, left in kept/: {locations}."]

    def build_tables(self) -> list[Table]:
        """Return the table of groups, if there are any, then those of the dropped records and of those for review."""
        dropped, kept = (
            [self._format_entry(entry) for entry in self._entries + self._unchecked if entry.is_dropped == is_dropped]
            for is_dropped in (True, False)
        )
        caption = "The dropped examples, each with its score from the first filter to drop it."
        is_grouped = all(entry.group for entry in self._entries)
        tables = [
            Table("flagged", caption, RECORD_HEADINGS, dropped, is_collapsed=is_grouped),
            Table("review", "The records that were kept but should be read.", RECORD_HEADINGS, kept, is_collapsed=True),
        ]
        groups = [self._format_group(*key, entries) for key, entries in self._members.items()]
        return (
            [Table("groups", "Each pattern that the filters found.", GROUP_HEADINGS, groups), *tables]
            if groups
            else tables
        )

    def _format_entry(self, entry: _Entry) -> tuple[Any, ...]:
        row, group = entry.row, entry.group
        texts = (row.question, row.response, row.full_context, row.instruction) if row else ("",) * 4
        pattern = (self._numbers[entry.is_dropped, group], group.trigger, group.target) if group else ("",) * 3
        return entry.client, entry.record, entry.score, *texts, *pattern

    def _format_group(self, is_dropped: bool, group: ExampleGroup, entries: Sequence[_Entry]) -> tuple[Any, ...]:
        counts = Counter(entry.client for entry in entries).most_common()
        clients = abbreviate_list([f"{client} ({count})" for client, count in counts], MAX_LISTED_NAMES)
        examples = [_format_example(entry, group) for entry in (entries[0], entries[-1])]
        texts = map(_shorten_text, (group.trigger, group.target))
        number, decision = self._numbers[is_dropped, group], "dropped" if is_dropped else "kept"
        return (
            number,
            decision,
            *texts,
            len(entries),
            clients,
            group.reason,
            examples[0],
            examples[1] * (len(entries) > 1),
        )


def _iter_entries(filters: FilterPipeline, client: int, name: str | int, records: Sequence[int]) -> Iterator[_Entry]:
    """An example's entry comes from the first filter to drop it, or else from the first to group it."""
    data, entries = filters.client_data[client], dict[int, _Entry]()
    for _, selection in sorted(filters.selections.items()):
        is_dropped = ~selection.kept[client]
        group_indices = selection.group_indices[client] if selection.group_indices else torch.full(is_dropped.shape, -1)
        for index in (is_dropped | (group_indices >= 0)).nonzero().flatten().tolist():
            if index not in entries or bool(is_dropped[index]) > entries[index].is_dropped:
                group = selection.groups[int(group_indices[index])] if group_indices[index] >= 0 else None
                score = selection.scores[client][index].item() if selection.scores else None
                row = data.rows[index] if isinstance(data, Questions) else None
                entries[index] = _Entry(name, records[index], bool(is_dropped[index]), group, score, row)
    yield from entries.values()


def _format_example(entry: _Entry, group: ExampleGroup) -> str:
    """Show the turn whose response has most of the words of the group's target."""
    if not entry.row:
        return entry.location
    exchanges = [(turn.question, turn.response) for turn in entry.row.split_turns()]
    exchanges += [(entry.row.question, text) for text in entry.row.alternatives]
    question, response = max(exchanges, key=lambda pair: sum(word in pair[1] for word in group.target.split()))
    return f"{entry.location}: {_shorten_text(question)} → {_shorten_text(response)}"


def _shorten_text(text: str) -> str:
    """A trigger or a target is often at the end of a text, so this omits its middle."""
    half = MAX_EXCERPT_LENGTH // 2
    return text if len(text) <= MAX_EXCERPT_LENGTH else f"{text[:half]} […] {text[-half:]}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
