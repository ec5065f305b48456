"""Codecs for the frames and SASL messages of each Hadoop RPC version. They do no I/O and read no clock."""
