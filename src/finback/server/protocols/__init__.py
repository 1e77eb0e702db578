"""The APIs that clients speak. Each translates its requests, and the events of a reply."""
