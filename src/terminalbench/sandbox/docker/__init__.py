"""This back end uses a Docker or Podman daemon, which may be on another machine."""
