"""Rewrite the matmuls of a traced function or model according to rules."""

from jfloat.transforms.api import audit, find_decisions, scaling_state, trace_call, transform
from jfloat.transforms.audit_table import format_table
from jfloat.transforms.monitor_state import MonitorLayout, MonitorState
from jfloat.transforms.rules import Decision, Rules, escape_glob, format_layer_name
from jfloat.transforms.traced_call import LayerAddress, TracedCall
