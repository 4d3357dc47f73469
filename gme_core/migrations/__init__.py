"""Opens the models that earlier releases stored. Nothing here is ever trained."""
