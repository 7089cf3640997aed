"""PAC-FNO (Jeon et al., 2024): a front end for cameras of any resolution."""
