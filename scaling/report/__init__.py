"""Figures and the report page."""

from scaling.report.page import write_ablation, write_fit, write_report, write_task_report

__all__ = ["write_ablation", "write_fit", "write_report", "write_task_report"]
