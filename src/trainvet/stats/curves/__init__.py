"""The spikes, breaks and trends of a loss, a metric or a learning rate."""
