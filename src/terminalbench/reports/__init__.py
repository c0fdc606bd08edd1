"""This package decides what a report may claim and whether two compare, and it shows them."""
