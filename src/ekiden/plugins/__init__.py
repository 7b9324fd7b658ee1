"""All that a connector or store from another package needs. See docs/connectors.md.

`python -m ekiden.plugins NAME_OR_URL` checks one against the contract that ours keep.
"""

from ekiden.kv_transfer.base import Connector, Setup, Store
from ekiden.protocol.events import Settled, Span, Stuck, Transfer

__all__ = ["Connector", "Settled", "Setup", "Span", "Store", "Stuck", "Transfer"]
