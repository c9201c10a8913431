"""Moved to ptaskd.model.deadlock."""

from ptaskd.model.deadlock import Job, Machine, Situation, Wait, explain

__all__ = ["Job", "Machine", "Situation", "Wait", "explain"]
