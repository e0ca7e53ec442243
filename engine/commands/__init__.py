"""One file for each command. `configs/commands.py` lists them."""
