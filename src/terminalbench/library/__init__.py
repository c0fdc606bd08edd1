"""The public functions and classes. `terminalbench` exports them; docs/library.md lists them."""
