"""Tables, the groups and stores that hold their rows, and the modules that look rows up."""
