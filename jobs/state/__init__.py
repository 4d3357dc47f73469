"""The online model and every ad's state. A night builds them and each refresh advances them, in backtests too."""
