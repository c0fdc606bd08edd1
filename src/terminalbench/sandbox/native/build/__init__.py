"""This package builds the usual Dockerfile as BuildKit does, straight into overlay layers."""
