"""What a stream on folders needs apart from Beam: what to read next, and its checkpoint."""
