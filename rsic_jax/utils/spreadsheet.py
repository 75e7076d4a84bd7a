"""Protection against formula injection in CSV output."""


def escape_csv_formula(cell: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell
