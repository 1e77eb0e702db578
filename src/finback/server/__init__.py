"""The HTTP server: the APIs of OpenAI, Anthropic and Ollama, and a web chat."""
