"""The neighbor graph: how alike two ads are, and the search for each ad's neighbors."""
