"""The HTTP door: OpenAI's API and a web chat."""
