"""The offline experiments on MovieLens-1M: `gme benchmark` and `gme study`."""
