"""The entry point of a cluster's host. Released clients ask for `opstudy.host:report` by name, so it must stay here."""

from opstudy.cluster.host import report

__all__ = ["report"]
