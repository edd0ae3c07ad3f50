"""The child process in which a campaign runs each test."""
