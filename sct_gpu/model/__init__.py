"""The fit and its result. Works on per-gene and per-cell arrays; the engine makes the passes."""
