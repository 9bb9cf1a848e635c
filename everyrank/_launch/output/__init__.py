"""What ranks print, show, log and ask, from where they send it to where the caller shows it."""
