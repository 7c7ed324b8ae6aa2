"""The public verbs: tables in, tables out."""
