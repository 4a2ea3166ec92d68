"""Muon for Megatron Core and Primus: call `install()`, then name a Muon optimizer in the config."""

from ._patch import install, uninstall

__all__ = ["install", "uninstall"]
