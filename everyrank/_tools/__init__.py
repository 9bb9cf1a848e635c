"""The tools, which look at a user's program from outside. The course's own code imports none."""
