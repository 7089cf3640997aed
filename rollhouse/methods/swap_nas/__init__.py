"""SWAP-NAS: searching for an image encoder without training."""
