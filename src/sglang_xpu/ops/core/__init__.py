"""How an op is declared, launched, tiled and compared."""
