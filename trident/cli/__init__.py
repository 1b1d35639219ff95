"""The `trident` command. Its modules only parse flags, call the library and print."""
