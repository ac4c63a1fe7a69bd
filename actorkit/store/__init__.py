"""The stores, and the bridge that lets asyncio libraries serve trio."""
