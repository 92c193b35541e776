"""A store's settings. Importing them loads no torch."""

from typing import Annotated

from pydantic import Field

from kvtransfer.settings import LAST_PORT, Port, Size
from kvtransfer_services.daemon.settings import CacheDaemonSettings


class StoreSettings(CacheDaemonSettings):
    """The store's tiers, and the ports on which KV enters and leaves them."""

    memory: Size | None = None
    """The store's memory tier, all taken at start-up. By default 4GiB, or half of what is free."""
    disk: str | None = None
    """A folder for the store's disk tier."""
    disk_size: Size = Field(default="100GiB", validate_default=True)
    """The most that the disk tier may hold."""
    backend: str | None = Field(default=None, repr=False)
    """A store that several share: valkey://HOST:PORT or mooncake://HOST:PORT."""
    checkpoint_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The part of memory and of the disk that windows and recurrent states may take."""
    pin_share: Annotated[float, Field(ge=0, le=0.5)] = 0.25
    """The part of memory and of the disk that pinned prefixes may take."""
    pool_port: Annotated[Port, Field(le=LAST_PORT - 15)] = 0
    """The first of 16 ports for KV, two for each model in use; 0 picks free ones."""
