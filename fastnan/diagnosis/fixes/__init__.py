"""Write a fix in the user's own words, and try it by replaying the edited code."""
