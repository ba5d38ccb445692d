"""The options that control how a table's file is loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileOptions:
    """Options for `files.read_table`. A value of None is detected from the file.

    Attributes:
        has_header: Whether the file has a header row.
        sheet: The name of a workbook's sheet.
        encoding: The codec of a text file.
        training_encoding: The training file's codec, assumed for a later file that is not Unicode.
        is_training: False for a file that is read with an existing schema.
        is_format_2: Load as version 0.2.0 did, including hidden sheets and extra header rows.
    """

    has_header: bool | None = None
    sheet: str | int | None = None
    encoding: str | None = None
    training_encoding: str | None = None
    is_training: bool = True
    is_format_2: bool = False
