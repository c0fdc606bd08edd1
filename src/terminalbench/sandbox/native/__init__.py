"""OCI containers on overlay file systems, with no daemon and no need for root."""
