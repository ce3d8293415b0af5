"""What saved files hold: their checks, their pickles and their older versions. Opening any of them runs pickle."""
