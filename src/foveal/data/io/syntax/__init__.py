"""The syntaxes that many formats are written in, each parsed in one place, within limits and without torch."""
