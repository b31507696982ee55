"""The statistics behind the diagnostics, the baselines and the scanpy functions. No AnnData here."""
