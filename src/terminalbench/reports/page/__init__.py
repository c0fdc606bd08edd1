"""This package renders a document as one HTML page that needs no script, font or network."""
