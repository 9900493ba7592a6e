"""What the `fastkl` command runs: training, experiments and reports. It needs the extra recipes."""
