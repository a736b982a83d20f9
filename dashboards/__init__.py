"""The pages of `mera ui`. They show what the commands do, through the same functions."""
