"""Two or more reports side by side, once the gate has let every pair through."""
