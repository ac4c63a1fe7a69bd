"""The MCP client.

`server.py` has the public names. A `Connection` makes the calls, and opens one `McpSession` after
another. A session reaches the server through an `McpEndpoint`. Only `server.py` may be imported
without the `mcp` extra.
"""

from .server import MCPServer as MCPServer, start_mcp_server as start_mcp_server
