"""Loading and deduplication of impressions and clicks, shared by the night, the refresh and the backtest."""
