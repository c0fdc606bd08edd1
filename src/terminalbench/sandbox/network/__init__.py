"""This package is a sandbox's only way out, and holds it to its network policy.

A sandbox has no device that leads anywhere. The kernel's packet filter, in the sandbox's own
network namespace, hands the first packet of each connection to a `Router` outside. If the policy
admits it, the router connects on the sandbox's behalf, and the kernel redirects the sandbox's
connection to the router. So whatever escapes the filter's rules goes nowhere.
"""
