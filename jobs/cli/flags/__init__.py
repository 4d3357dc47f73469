"""The subcommands' flags and help."""
