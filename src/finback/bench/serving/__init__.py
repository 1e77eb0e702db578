"""Load against any OpenAI server, with benchmark_serving's definitions and result keys."""
