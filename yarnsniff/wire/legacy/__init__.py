"""The codecs of RPC versions 4 to 8."""
