"""The one way in for impressions and clicks. The night, the refresh and the backtest all take it."""
