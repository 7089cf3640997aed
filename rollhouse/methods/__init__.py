"""The auxiliary methods: a folder for each, with its network, fitter and wrapper."""
