"""Tasks that differ from client to client, and whose SARSA fixed points are known."""
