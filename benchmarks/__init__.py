"""Without this file, the `benchmarks` package that Opacus installs would be imported instead."""
