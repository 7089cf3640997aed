"""The contracts (env, step, agent, policy, config), random streams, buffers, capture and the process group."""
