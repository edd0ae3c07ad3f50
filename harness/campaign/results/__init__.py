"""The journal and the published results of a campaign run."""
