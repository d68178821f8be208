"""Figures and the report page."""

from scaling.report.page import write_fit, write_report

__all__ = ["write_fit", "write_report"]
