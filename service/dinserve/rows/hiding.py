"""Keeping erased users out of a model's scores and examples. Its tables never change, so their ids are passed over."""

from collections.abc import Callable, Mapping
from typing import Any

from dinserve.bundle.features import Features, IdFeature
from dinserve.rows.overlay import id_space
from dinserve.rows.vocabulary import Id

IsErased = Callable[[Id], bool]


def _features_of_users(features: Features) -> list[IdFeature]:
    """The user's id, and those that read the same rows, such as an author's id.

    Features that are hashed into one table share rows only by chance: there, item 52 isn't user 52.
    """
    named = [each for each in features.id_features if each.name == features.user_id]
    spaces = {id_space(each) for each in named if each.coding.kind != "hash"}
    names = {each.name for each in features.id_features if each in named or id_space(each) in spaces}
    return [each for each in features.id_features if features.copies.get(each.name, each.name) in names]


class Hider:
    def __init__(self, features: Features, is_erased: IsErased) -> None:
        self._features, self._is_erased = features, is_erased
        of_users = _features_of_users(features)
        self.names = [each.name for each in of_users]
        self._vocabularies = {each.coding.name for each in of_users if each.coding.kind == "vocabulary"}

    def is_of_erased(self, user_key: str | None, columns: Mapping[str, list[Id]]) -> bool:
        """Whether a request is an erased user's, by its key or else by the model's feature for that."""
        return any(map(self._is_erased, [user_key] if user_key else columns.get(self._features.user_id or "", ())))

    def hide(self, ids: dict[str, list[Id]]) -> None:
        """Before any look-up or live update, so that on every path they get the stand-in, and are listed as unknown."""
        for name in self.names:
            if any(map(self._is_erased, ids[name])):
                ids[name] = [None if self._is_erased(each) else each for each in ids[name]]

    def places_hidden(self, name: str, ids: list[Id]) -> list[int]:
        return [place for place, each in enumerate(ids) if self._is_erased(each)] if name in self.names else []

    def shown_features(self) -> Features:
        """Without the erased among the vocabularies' examples."""
        return Features.model_validate(self._shown(self._features.model_dump()))

    def _shown(self, part: Any) -> Any:
        if isinstance(part, list | tuple):
            return tuple(map(self._shown, part))
        if not isinstance(part, dict):
            return part
        if part.get("kind") == "vocabulary" and part["name"] in self._vocabularies:
            return part | {"examples": tuple(each for each in part["examples"] if not self._is_erased(each))}
        return {key: self._shown(each) for key, each in part.items()}

    def is_named_in(self, part: Any, holds_users: bool = False) -> bool:
        """Whether a request, or this part of one, has an erased user's id."""
        if isinstance(part, dict):
            return any(self.is_named_in(each, key in ("user_key", *self.names)) for key, each in part.items())
        if isinstance(part, list):
            return any(self.is_named_in(each, holds_users) for each in part)
        return holds_users and self._is_erased(part)
