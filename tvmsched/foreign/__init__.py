"""Arrays of other kinds than NumPy's, for the front doors that give back the kind they take."""
