"""The config.json beside a checkpoint."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path


class ModelConfig:
    """The settings of a model and its submodels. The file is read only if a setting is needed."""

    def __init__(self, checkpoint_file: Path) -> None:
        self.path = checkpoint_file.with_name("config.json")

    def find_values(self, *keys: str) -> list[object]:
        """Return the values other than null that any of `keys` has, at any depth."""
        return [value for key in keys for value in self._values_by_key.get(key, ())]

    @functools.cached_property
    def _values_by_key(self) -> dict[str, list[object]]:
        values_by_key: dict[str, list[object]] = {}
        try:
            for key, value in _list_settings(json.loads(self.path.read_bytes())):
                values_by_key.setdefault(key, []).append(value)
        except FileNotFoundError:
            pass
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.path} must be valid JSON: {error}") from None
        return values_by_key


def _list_settings(node: object) -> Iterator[tuple[str, object]]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if value is not None:
            yield key, value
            yield from _list_settings(value)
