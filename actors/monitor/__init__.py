"""From a backend's facts to a verdict on each attempt."""
