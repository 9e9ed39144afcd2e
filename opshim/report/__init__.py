"""What a run met, as data, and its rendering in each format. Nothing here imports torch."""

from opshim.report.comparison import Comparison, load_reports
from opshim.report.data import Report, Row
from opshim.report.output import format_for
from opshim.report.text import percent

__all__ = ["Comparison", "Report", "Row", "format_for", "load_reports", "percent"]
