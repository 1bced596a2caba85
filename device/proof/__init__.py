"""Each fast path is compared with its plain form on the user's own device, and is dropped alone if it fails."""
