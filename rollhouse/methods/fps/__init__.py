"""FPS: restoring damaged frames with the diffusion prior."""
