"""The conditions under which a run is a valid test. `conditions` lists them, and the other modules test them."""
