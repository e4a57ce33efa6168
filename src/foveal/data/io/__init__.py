"""File formats: bytes to text, tables and pixels."""
