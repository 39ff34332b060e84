"""Running models behind one `Runtime` protocol, observing their tensors, and measuring error."""
