"""An alarm for images that are unlike the good ones: `anomaly`. It is fitted in one go, and not in the loop."""
