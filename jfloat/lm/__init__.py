"""A Llama-style language model: load one, evaluate it under recipes, and train it."""

from jfloat.lm.evaluation import Score, diagnose, evaluate
from jfloat.lm.llama import Llama, LlamaConfig
from jfloat.lm.pretrained import Pretrained, load_pretrained
from jfloat.lm.text import Corpus, python_documentation, read_text
from jfloat.lm.training import Run, Settings, Trainer

__all__ = [
    "Corpus",
    "Llama",
    "LlamaConfig",
    "Pretrained",
    "Run",
    "Score",
    "Settings",
    "Trainer",
    "diagnose",
    "evaluate",
    "load_pretrained",
    "python_documentation",
    "read_text",
]
