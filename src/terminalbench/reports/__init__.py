"""Claim-safe reports: what they may say, whether two may be compared, and how they are shown."""
