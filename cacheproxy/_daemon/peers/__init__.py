"""The other daemons of a cluster, as a source that comes before the origin."""
