"""Every ad's state: a night opens it and each refresh advances it, in production and in the backtest alike."""
