"""Columns and tables, their Arrow import and export, and their tensor dicts."""

from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.concat import concat
from merlin_arrow.table.construct import column, table
from merlin_arrow.table.convert import convert
from merlin_arrow.table.table import Record, Table
from merlin_arrow.table.trees import hide_from_autograph

hide_from_autograph(Column, Record, Table, Schema, ColumnSchema, column, concat, convert, table)

__all__ = ["Column", "Table", "column", "concat", "convert", "table"]
