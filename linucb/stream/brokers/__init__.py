"""What a stream on Kafka or Pub/Sub needs apart from Beam: addresses, messages and its first model."""
