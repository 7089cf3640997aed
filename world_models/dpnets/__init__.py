"""Features in which a policy's dynamics are linear (DPNets; Kostic et al., 2024)."""
