"""File formats that others define: CSV and DBC."""
