"""Drop-ins for the norm functions of other libraries, under those libraries' own signatures."""
