"""Block drafters, which guess several tokens in one pass: DFlash, DFlash 2 and DSpark."""
