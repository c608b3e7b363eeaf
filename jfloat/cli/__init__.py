"""The `jfloat` command. `main` declares the options, and each command has a module of its name."""
