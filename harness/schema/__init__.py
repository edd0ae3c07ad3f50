"""The schemas of scenarios, rigs, release manifests and posteriors."""
