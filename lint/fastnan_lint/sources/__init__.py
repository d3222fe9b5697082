"""Reading and parsing scripts and notebooks, and writing them back with every other byte intact."""
