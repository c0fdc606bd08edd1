"""Importers turn other harnesses' result folders into reports. What is not recorded is unknown."""
