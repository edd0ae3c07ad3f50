"""The transferability map: where simulation agrees with the bench."""
