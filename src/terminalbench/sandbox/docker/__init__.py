"""The back end for a Docker or Podman daemon, which may be on another machine."""
