"""The type annotation for pytrees."""

from typing import Any

type PyTree = Any
