"""A plan as one HTML page, with no scripts and nothing to fetch."""

from leanlstm.search.report.document import page

__all__ = ["page"]
