"""The domain model of YARN: records, events and cluster state. It does no I/O and reads no clock."""
