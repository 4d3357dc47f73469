"""The refresh, which updates the table `current` with new events and ads. It changes nothing that a night stores."""
