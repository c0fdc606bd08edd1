"""The native back end runs OCI containers on overlays, with no daemon and no need for root."""
