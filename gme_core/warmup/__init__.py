"""Two ways to move a new ad's vector toward its first impressions."""
