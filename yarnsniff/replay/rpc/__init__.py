"""An asyncio client for Hadoop RPC."""
