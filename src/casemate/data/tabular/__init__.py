"""Files of rows and columns: CSV, TSV, JSON Lines and Parquet, holding texts or a table."""

from casemate.data.tabular.schemas import TableSchema, TextSchema

__all__ = ["TableSchema", "TextSchema"]
