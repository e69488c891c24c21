"""Tags say what a column means. The names and rules are NVIDIA Merlin's."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum, auto

from merlin_arrow.errors import SchemaError


class Tags(StrEnum):
    """The standard tags. Each equals its lower-case name; any other string is a custom tag."""

    BINARY = auto()
    BINARY_CLASSIFICATION = auto()
    CATEGORICAL = auto()
    CLASSIFICATION = auto()
    CONTEXT = auto()
    CONTINUOUS = auto()
    EMBEDDING = auto()
    ID = auto()
    ITEM = auto()
    ITEM_ID = auto()
    LIST = auto()
    MULTI_CLASS = auto()
    MULTI_CLASS_CLASSIFICATION = auto()
    REGRESSION = auto()
    SEQUENCE = auto()
    SESSION = auto()
    SESSION_ID = auto()
    TARGET = auto()
    TEXT = auto()
    TEXT_TOKENIZED = auto()
    TIME = auto()
    TOKENIZED = auto()
    USER = auto()
    USER_ID = auto()


_COMPOUND = (Tags.ITEM_ID, Tags.SESSION_ID, Tags.USER_ID, Tags.TEXT_TOKENIZED)
_STANDARD = {tag.value: tag for tag in Tags}
_CONTRADICTIONS = [
    {Tags.CONTINUOUS, Tags.CATEGORICAL},
    {Tags.CONTINUOUS, Tags.ID},
    {Tags.EMBEDDING, Tags.CATEGORICAL},
    {Tags.EMBEDDING, Tags.CONTINUOUS},
    {Tags.EMBEDDING, Tags.ID},
]

TagsLike = str | Iterable[str]


def listed(tags: TagsLike | None) -> list[str]:
    """One tag, several or None, as a list."""
    if tags is None:
        return []
    return list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]


def _atoms(tag: object) -> list[str]:
    text = getattr(tag, "value", tag)
    if not isinstance(text, str):
        raise SchemaError(f"{tag!r} is not a tag", "Give a string or a member of Tags.")
    return [
        _STANDARD.get(part, part) for part in (text.split("_") if text in _COMPOUND else [text])
    ]


class TagSet(frozenset[str]):
    """A column's tags. A compound tag is stored as its parts, and found when all are there.

    >>> tags = TagSet([Tags.ITEM_ID, "mine"])
    >>> sorted(map(str, tags)), Tags.ITEM_ID in tags
    (['id', 'item', 'mine'], True)
    """

    def __new__(cls, tags: TagsLike | None = None) -> TagSet:
        atoms = {atom for tag in listed(tags) for atom in _atoms(tag)}
        for pair in _CONTRADICTIONS:
            if pair <= atoms:
                first, second = sorted(pair)
                raise SchemaError(
                    f"The tags '{first}' and '{second}' contradict each other", "Keep one of them."
                )
        return super().__new__(cls, atoms)

    def __contains__(self, tag: object) -> bool:
        return self.issuperset(_atoms(tag))

    def overridden_by(self, tags: TagsLike) -> TagSet:
        """These tags and the new ones, less those that the new ones contradict."""
        new = TagSet(tags)
        kept = (old for old in self if all({old, tag} not in _CONTRADICTIONS for tag in new))
        return TagSet([*kept, *new])

    def __repr__(self) -> str:
        return repr(sorted(map(str, self)))
