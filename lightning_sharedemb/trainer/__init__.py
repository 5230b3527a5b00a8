"""Keeps importable the modules that a pickle from version 0.1 may name."""

import importlib
import sys

_MOVED = {
    "checkpoint": "strategy.checkpoint",
    "joint": "joint.module",
    "joint_checkpoint": "joint.checkpoint",
    "launcher": "strategy.launcher",
    "layout": "strategy.layout",
    "model_callbacks": "joint.callbacks",
    "routing": "joint.routing",
    "statistics": "strategy.statistics",
    "strategy": "strategy.strategy",
}

for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"lightning_sharedemb.{_new}")
